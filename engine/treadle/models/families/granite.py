"""Granite 3, which is Llama with four multipliers, and may have experts."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.models.design import Config, Count, Design, ExpertNames, Mixture, read
from treadle.models.rope import rotation_of

Multiplier = Annotated[float, Meta(ge=1e-4, le=1e4)]
EXPERTS = tuple(ExpertNames(module="block_sparse_moe", router=name) for name in ("router.layer", "router"))


class _Granite(Config, kw_only=True):
    attention_bias: bool = False
    embedding_multiplier: Multiplier = 1
    attention_multiplier: Multiplier = 1
    residual_multiplier: Multiplier = 1
    logits_scaling: Multiplier = 1


class _GraniteMoe(_Granite, kw_only=True):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2


def granite(checkpoint: Checkpoint) -> Design:
    return _design(checkpoint, read(checkpoint, _Granite, mlp_bias=False))


def granite_moe(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _GraniteMoe)
    mixture = Mixture(
        names=EXPERTS,
        experts=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        width=config.inner_width,
    )
    return replace(_design(checkpoint, config), mixture=mixture)


def _design(checkpoint: Checkpoint, config: _Granite) -> Design:
    # Only norms read the residual, so it can be divided by what each branch would be multiplied by.
    divisor = config.residual_multiplier
    return Design(
        config=replace(config, epsilon=config.epsilon / divisor**2),
        biases=("qkv", "out") if config.attention_bias else (),
        rotation=rotation_of(checkpoint, config.head_width),
        scales=(config.attention_multiplier,) * config.num_hidden_layers,
        embedding_scale=config.embedding_multiplier / divisor,
        logit_scale=1 / config.logits_scaling,
    )
