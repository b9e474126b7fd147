"""Qwen2 and 2.5, which have biases, and Qwen3, which has norms of its heads and may have experts."""

from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.checkpoint.config import Size
from treadle.models.design import Config, Count, Design, Mixture, Names, Window, read
from treadle.models.rope import rotation_of

QWEN3 = Names(head_norms=("self_attn.q_norm", "self_attn.k_norm"))


class _Qwen2(Config, kw_only=True):
    use_sliding_window: bool = False
    sliding_window: Window = 4096
    max_window_layers: int = 28
    attention_bias: bool = False


class _Qwen3(_Qwen2, kw_only=True):
    head_dim: Count = 128


class _Qwen3Moe(_Qwen2, kw_only=True):
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: frozenset[int] = frozenset()


def qwen2(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Qwen2, use_mrope=False, dual_chunk_attention_config=None)
    return replace(_design(checkpoint, config, config.max_window_layers), names=Names(), biases=("qkv",))


def qwen3(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Qwen3)
    return _design(checkpoint, config, config.max_window_layers)


def qwen3_moe(checkpoint: Checkpoint) -> Design:
    config = read(checkpoint, _Qwen3Moe, dual_chunk_attention_config=None)
    between = {layer for layer in range(config.num_hidden_layers) if (layer + 1) % config.decoder_sparse_step}
    mixture = Mixture(
        experts=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        renormalises=config.norm_topk_prob,
        dense_layers=config.mlp_only_layers | between,
    )
    return replace(_design(checkpoint, config, first_window=0), mixture=mixture)


def _design(checkpoint: Checkpoint, config: _Qwen2, first_window: int) -> Design:
    return Design(
        config=config,
        names=QWEN3,
        biases=("qkv", "out") if config.attention_bias else (),
        rotation=rotation_of(checkpoint, config.head_width),
        windows=tuple(window * config.use_sliding_window for window in config.windows(first=first_window)),
    )
