"""GPT-2, with learned positions."""

from msgspec import field
from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.models.design import EVERY_LAYER, Config, Design, Epsilon, Names, read

NAMES = Names(
    roots=("transformer.", ""),
    embedding="wte",
    positions="wpe",
    layers="h",
    final_norm="ln_f",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    out="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
)


class Gpt2Config(Config, kw_only=True):
    activation: str = field(name="activation_function", default="gelu_new")
    epsilon: Epsilon = field(name="layer_norm_epsilon", default=1e-5)
    tie_word_embeddings: bool = True
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False


def gpt2(checkpoint: Checkpoint) -> Design:
    # A few of the head's inputs are far larger than the rest, and 8 bits would drown the others.
    return replace(design_of(read(checkpoint, Gpt2Config)), transposed=True, precise_head=True)


def design_of(config: Gpt2Config) -> Design:
    scale = config.head_width**-0.5 if config.scale_attn_weights else 1
    layers = range(1, config.num_hidden_layers + 1)
    return Design(
        config=config,
        names=NAMES,
        biases=EVERY_LAYER,
        layer_norm=True,
        scales=tuple(scale / layer if config.scale_attn_by_inverse_layer_idx else scale for layer in layers),
        gated=False,
    )
