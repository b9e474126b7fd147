"""MPT, with ALiBi."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.models.design import Config, Count, Design, Epsilon, Names, Positive, alibi_slopes, read, require

NAMES = Names(
    roots=("transformer.", ""),
    embedding="wte",
    layers="blocks",
    final_norm="norm_f",
    attention_norm="norm_1",
    qkv=("attn.Wqkv",),
    out="attn.out_proj",
    mlp_norm="norm_2",
    up=("ffn.up_proj",),
    down="ffn.down_proj",
)


class _Attention(Struct, frozen=True):
    alibi_bias_max: Positive = 8
    clip_qkv: Annotated[float, Meta(ge=0)] | None = None
    softmax_scale: Positive | None = None


class _Config(Config, kw_only=True):
    epsilon: Epsilon = field(name="layer_norm_epsilon", default=1e-5)
    tie_word_embeddings: bool = True
    expansion_ratio: Count = 4
    norm_type: Literal["layernorm", "low_precision_layernorm"] = "layernorm"
    attn_config: _Attention = _Attention()
    ffn_config: dict[str, object] = field(default_factory=dict)


def mpt(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Config, no_bias=True, logit_scale=None)
    require(checkpoint, config.ffn_config, ffn_type="mptmlp", ffn_act_fn=None)
    require(
        checkpoint,
        checkpoint.config.get("attn_config", {}),
        attn_type="multihead_attention",
        alibi=True,
        rope=False,
        prefix_lm=False,
        qk_ln=False,
        sliding_window_size=-1,
    )
    attention = config.attn_config
    return Design(
        config=replace(
            config, activation="gelu", intermediate_size=config.expansion_ratio * config.hidden_size
        ),
        names=NAMES,
        layer_norm=True,
        norm_biases=False,
        scales=(attention.softmax_scale,) * config.num_hidden_layers if attention.softmax_scale else (),
        slopes=alibi_slopes(config.num_attention_heads, attention.alibi_bias_max),
        clip_qkv=attention.clip_qkv,
        gated=False,
    )
