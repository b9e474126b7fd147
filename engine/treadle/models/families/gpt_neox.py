"""GPT-NeoX, and so Pythia, Dolly and Polyglot."""

from msgspec import field

from treadle.checkpoint import Checkpoint
from treadle.models.design import EVERY_LAYER, Config, Design, Epsilon, Names, read
from treadle.models.rope import rotation_of

NAMES = Names(
    roots=("gpt_neox.", ""),
    heads=("embed_out", "lm_head"),
    embedding="embed_in",
    final_norm="final_layer_norm",
    qkv=("attention.query_key_value",),
    out="attention.dense",
    up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
)


class _Config(Config, kw_only=True):
    activation: str = field(name="hidden_act", default="gelu")
    epsilon: Epsilon = field(name="layer_norm_eps", default=1e-5)
    use_parallel_residual: bool = True
    attention_bias: bool = True


def gpt_neox(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Config)
    return Design(
        config=config,
        names=NAMES,
        biases=EVERY_LAYER if config.attention_bias else ("mlp",),
        grouped_qkv=True,
        layer_norm=True,
        parallel=config.use_parallel_residual,
        rotation=rotation_of(checkpoint, config.head_width, share=0.25),
        gated=False,
        precise_head=True,  # in Pythia, as in GPT-2, 8 bits there cost more than in all the layers
    )
