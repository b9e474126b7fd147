"""OPT. Its 350M model has narrower embeddings, and its norms after each addition."""

from msgspec import field
from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.checkpoint.config import Size
from treadle.models.design import EVERY_LAYER, Config, Design, Epsilon, Names, read

NAMES = Names(
    roots=("model.decoder.", "decoder."),
    positions="embed_positions",
    final_norm="final_layer_norm",
    attention_norm="self_attn_layer_norm",
    out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    up=("fc1",),
    down="fc2",
)


class _Config(Config, kw_only=True):
    activation: str = field(name="activation_function", default="relu")
    epsilon: Epsilon = 1e-5
    tie_word_embeddings: bool = True
    do_layer_norm_before: bool = True
    no_final_norm: bool = field(name="_remove_final_layer_norm", default=False)
    word_embed_proj_dim: Size | None = None
    enable_bias: bool = True


def opt(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Config, layer_norm_elementwise_affine=True)
    has_final_norm = config.do_layer_norm_before and not config.no_final_norm
    return Design(
        config=config,
        names=NAMES if has_final_norm else replace(NAMES, final_norm=None),
        biases=EVERY_LAYER if config.enable_bias else (),
        layer_norm=True,
        norms_follow=not config.do_layer_norm_before,
        gated=False,
        embedding_width=None
        if config.word_embed_proj_dim == config.hidden_size
        else config.word_embed_proj_dim,
        first_position=2,
    )
