"""Falcon: 7B with one KV head, 40B and later with groups of heads, and the RW models with ALiBi."""

from typing import Literal

from msgspec import field
from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.models.design import EVERY_LAYER, Config, Count, Design, Epsilon, alibi_slopes, read, require
from treadle.models.families import bloom
from treadle.models.rope import rotation_of


class _Config(Config, kw_only=True):
    activation: str = field(name="activation", default="gelu")
    epsilon: Epsilon = field(name="layer_norm_epsilon", default=1e-5)
    tie_word_embeddings: bool = True
    new_decoder_architecture: bool = False
    multi_query: bool = True
    num_kv_heads: Count | None = None
    parallel_attn: bool = True
    num_ln_in_parallel_attn: Literal[1, 2] = 2
    alibi: bool = False
    bias: bool = False


def falcon(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Config, apply_residual_connection_post_layernorm=False)
    names, kv_heads = replace(bloom.NAMES, embedding_norm=None), 1 if config.multi_query else None
    if config.parallel_attn:
        names = replace(names, mlp_norm=None)
    if config.new_decoder_architecture:
        require(checkpoint, checkpoint.config, parallel_attn=True)
        kv_heads = config.num_kv_heads
        if config.num_ln_in_parallel_attn == 2:
            names = replace(names, attention_norm="ln_attn", mlp_norm="ln_mlp")
    design = Design(
        config=replace(config, num_key_value_heads=kv_heads),
        names=names,
        biases=EVERY_LAYER if config.bias else (),
        grouped_qkv=True,
        layer_norm=True,
        parallel=config.parallel_attn,
        gated=False,
    )
    if not config.alibi:
        return replace(design, rotation=rotation_of(checkpoint, config.head_width))
    # Here the slopes are scaled along with the scores.
    slopes = (slope / config.head_width**0.5 for slope in alibi_slopes(config.num_attention_heads))
    return replace(design, slopes=tuple(slopes))
