"""Mistral, which may have a window, and Mixtral, which has experts."""

from msgspec import field

from treadle.checkpoint import Checkpoint
from treadle.models.design import Config, Count, Design, Epsilon, ExpertNames, Mixture, Window, read
from treadle.models.rope import rotation_of


class _Mistral(Config, kw_only=True):
    num_key_value_heads: Count | None = 8
    sliding_window: Window = 4096


class _Mixtral(_Mistral, kw_only=True):
    epsilon: Epsilon = field(name="rms_norm_eps", default=1e-5)
    sliding_window: Window = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2


def mistral(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Mistral)
    return Design(
        config=config, rotation=rotation_of(checkpoint, config.head_width), windows=config.windows()
    )


def mixtral(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Mixtral)
    return Design(
        config=config,
        rotation=rotation_of(checkpoint, config.head_width, theta=1e6),
        windows=config.windows(),
        mixture=Mixture(
            names=(ExpertNames(module="block_sparse_moe", projections=("w1", "w3", "w2")), ExpertNames()),
            experts=config.num_local_experts,
            chosen=config.num_experts_per_tok,
            width=config.inner_width,
        ),
    )
