"""Gemma 1 to 3. Of a Gemma 3 that sees images, only the text model is run."""

from msgspec import field
from msgspec.structs import replace

from treadle.backends.program import Rotation
from treadle.checkpoint import Checkpoint
from treadle.models.design import Config, Count, Design, Names, Positive, Window, read
from treadle.models.rope import rotation_of

GEMMA2 = Names(
    after_attention="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)
GEMMA3 = replace(
    GEMMA2,
    roots=("model.", "language_model.model.", "model.language_model.", ""),
    heads=("lm_head", "language_model.lm_head"),
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
)


class _Gemma(Config, kw_only=True):
    head_dim: Count = 256
    activation: str = field(name="hidden_act", default="gelu_pytorch_tanh")
    tie_word_embeddings: bool = True
    attention_bias: bool = False


class _Gemma2(_Gemma, kw_only=True):
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    activation: str = field(name="hidden_activation", default="gelu_pytorch_tanh")
    query_pre_attn_scalar: Positive = 256
    sliding_window: Window = 4096
    sliding_window_pattern: Count = 2
    final_logit_softcapping: Positive | None = 30
    attn_logit_softcapping: Positive | None = 50


class _Gemma3(_Gemma2, kw_only=True):
    sliding_window_pattern: Count = 6
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: Positive | None = None
    rope_local_base_freq: Positive = 1e4


def gemma(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Gemma)
    if config.activation == "gelu":  # the first releases said this, and meant the approximation
        config = replace(config, activation="gelu_pytorch_tanh")
    return _first(config, rotation_of(checkpoint, config.head_width))


def gemma2(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Gemma2)
    return _second(config, rotation_of(checkpoint, config.head_width))


def gemma3(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Gemma3)
    rope, width = checkpoint.config["rope_parameters"], config.head_width
    full, sliding = rope.get("full_attention"), rope.get("sliding_attention", {})
    return replace(
        _second(config, rotation_of(checkpoint, width, theta=1e6, settings=full)),
        names=GEMMA3,
        ignored=r"^(model\.)?(vision_tower|multi_modal_projector)\.",
        sliding_rotation=rotation_of(checkpoint, width, theta=config.rope_local_base_freq, settings=sliding),
    )


def _first(config: _Gemma, rotation: Rotation) -> Design:
    return Design(
        config=config,
        biases=("qkv", "out") if config.attention_bias else (),
        norm_shift=1,
        rotation=rotation,
        embedding_scale=config.hidden_size**0.5,
    )


def _second(config: _Gemma2, rotation: Rotation) -> Design:
    return replace(
        _first(config, rotation),
        names=GEMMA2,
        windows=config.windows(full_every=config.sliding_window_pattern),
        scales=(config.query_pre_attn_scalar**-0.5,) * config.num_hidden_layers,
        attention_cap=config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
    )
