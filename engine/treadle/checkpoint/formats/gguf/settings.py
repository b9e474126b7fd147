"""A GGUF's metadata as the config that transformers would have."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from treadle.checkpoint.config import Config, Size
from treadle.checkpoint.files import checked
from treadle.checkpoint.stored import Stored
from treadle.errors import CheckpointError

MODEL_TYPES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2", "phi3", "stablelm", "glm4")},
    **{name: name for name in ("gpt2", "falcon", "bloom", "mpt", "starcoder2", "granite", "granitemoe")},
    "baichuan": "llama",
    "chatglm": "glm",
    "gemma3": "gemma3_text",
    "gptneox": "gpt_neox",
    "phi2": "phi",
    "qwen3moe": "qwen3_moe",
    "starcoder": "gpt_bigcode",
}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# These repeat what the tensors' shapes say, or do not bear on generation.
IGNORED = {"vocab_size", "attention.value_length", "tensor_data_layout", "rope.scaling.finetuned"}
# GGUF does not record what sets these models apart, so llama.cpp too tells them by their depth.
BAICHUAN_13B_LAYERS = 40
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}


def _key(field: str) -> str:
    return field.replace("__", ".")


class Settings(Struct, kw_only=True, rename=_key, forbid_unknown_fields=True):
    """The keys under the architecture's name, with `__` for a dot."""

    context_length: Size
    embedding_length: Size
    block_count: Size
    feed_forward_length: Size | None = None
    expert_feed_forward_length: Size | None = None
    expert_count: int = 0
    expert_used_count: int = 0
    use_parallel_residual: bool = True
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    attention__head_count: Size
    attention__head_count_kv: Size | None = None
    attention__key_length: Size | None = None
    attention__layer_norm_rms_epsilon: float | None = None
    attention__layer_norm_epsilon: float | None = None
    attention__sliding_window: int = 0
    attention__sliding_window_pattern: Size | None = None
    attention__max_alibi_bias: float = 0
    attention__clamp_kqv: float | None = None
    rope__dimension_count: Size | None = None
    rope__freq_base: float = 10000.0
    rope__freq_base_swa: float = 10000.0
    rope__scale_linear: float = 1.0
    rope__scaling__type: str | None = None
    rope__scaling__factor: float = 1.0
    rope__scaling__original_context_length: Size | None = None
    rope__scaling__attn_factor: float | None = None
    rope__scaling__yarn_attn_factor: float | None = None
    rope__scaling__yarn_beta_fast: float | None = None
    rope__scaling__yarn_beta_slow: float | None = None

    @property
    def kv_heads(self) -> int:
        return self.attention__head_count_kv or self.attention__head_count

    @property
    def head_width(self) -> int:
        return self.attention__key_length or max(self.embedding_length // self.attention__head_count, 1)


class _GraniteSettings(Settings, kw_only=True):
    # To llama.cpp, 0 means that one of these three is not set.
    attention__scale: float = 0
    embedding_scale: float = 0
    residual_scale: float = 0
    logit_scale: float = 1.0


def read_settings(path: Path, metadata: Mapping[str, Any]) -> tuple[str, Settings]:
    """With transformers' model_type."""
    architecture = str(metadata.get("general.architecture"))
    if architecture not in MODEL_TYPES:
        raise CheckpointError(
            f"{path}: architecture {architecture!r} is not supported; "
            f"supported: {', '.join(sorted(MODEL_TYPES))}"
        )
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    kind = _GraniteSettings if architecture.startswith("granite") else Settings
    settings = checked({key: own[key] for key in own.keys() - IGNORED}, kind, f"{path}: {architecture}")
    if kind is _GraniteSettings and not own.get("rope.scaling.finetuned", True):  # there it turns RoPE off
        raise CheckpointError(f"{path}: {architecture}.rope.scaling.finetuned False is not supported")
    if architecture == "baichuan" and settings.block_count == BAICHUAN_13B_LAYERS:
        raise CheckpointError(f"{path}: Baichuan 13B is not supported as GGUF")
    if architecture == "llama" and (settings.expert_count > 1 or settings.attention__sliding_window):
        return "mixtral" if settings.expert_count > 1 else "mistral", settings
    return MODEL_TYPES[architecture], settings


def config_of(family: str, settings: Settings, tensors: Mapping[str, Stored]) -> Config:
    """`tensors` have GGUF's names. A family skips the settings that it does not have."""
    s = settings
    epsilon = s.attention__layer_norm_rms_epsilon or s.attention__layer_norm_epsilon
    return {
        **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"), epsilon),
        "hidden_size": s.embedding_length,
        "intermediate_size": s.feed_forward_length,
        "num_hidden_layers": s.block_count,
        "num_attention_heads": s.attention__head_count,
        "num_key_value_heads": s.kv_heads,
        "max_position_embeddings": s.context_length,
        "model_type": family,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "head_dim": s.head_width,
        "tie_word_embeddings": "output.weight" not in tensors,
        "sliding_window": s.attention__sliding_window or None,
        "attn_logit_softcapping": s.attn_logit_softcapping,
        "final_logit_softcapping": s.final_logit_softcapping,
        "rope_theta": s.rope__freq_base,
        "rope_scaling": _rope_scaling(s, tensors),
        "partial_rotary_factor": (s.rope__dimension_count or s.head_width) / s.head_width,
        **_particulars(family, s, tensors),
    }


def _particulars(family: str, s: Settings, tensors: Mapping[str, Stored]) -> Config:
    def has(*names: str) -> bool:
        return any(f"blk.0.{name}" in tensors for name in names)

    biased = has("attn_q.bias", "attn_qkv.bias")
    match family:
        case "llama" | "qwen3" | "glm" | "glm4":
            return {"attention_bias": biased, "mlp_bias": has("ffn_up.bias")}
        case "mixtral":
            return {"num_local_experts": s.expert_count, "num_experts_per_tok": s.expert_used_count}
        case "granite" | "granitemoe":
            assert isinstance(s, _GraniteSettings)
            return _particulars("mixtral", s, tensors) | {
                "attention_bias": biased,
                "attention_multiplier": s.attention__scale or s.head_width**-0.5,
                "embedding_multiplier": s.embedding_scale or 1,
                "residual_multiplier": s.residual_scale or 1,
                "logits_scaling": s.logit_scale,
            }
        case "qwen3_moe":
            return {
                "num_experts": s.expert_count,
                "num_experts_per_tok": s.expert_used_count,
                "moe_intermediate_size": s.expert_feed_forward_length,
                "norm_topk_prob": True,
            }
        case "gemma2" | "gemma3_text":
            is_27b = s.block_count == GEMMA_27B_LAYERS[family]
            scalar = s.embedding_length // s.attention__head_count if is_27b else s.head_width
            local = {
                "rope_local_base_freq": s.rope__freq_base_swa,
                "sliding_window_pattern": s.attention__sliding_window_pattern,
            }
            always = {  # the earliest files of Gemma 2 leave these out
                "sliding_window": s.attention__sliding_window or 4096,
                "attn_logit_softcapping": s.attn_logit_softcapping or 50.0,
                "final_logit_softcapping": s.final_logit_softcapping or 30.0,
            }
            return {"query_pre_attn_scalar": scalar} | (local if family == "gemma3_text" else always)
        case "stablelm":
            return {"use_qkv_bias": biased, "use_parallel_residual": not has("ffn_norm.weight")}
        case "gpt_neox":
            return {"use_parallel_residual": s.use_parallel_residual, "attention_bias": biased}
        case "gpt_bigcode":
            return {"multi_query": s.kv_heads == 1}
        case "falcon":
            two_norms = has("attn_norm_2.weight")
            return {
                "new_decoder_architecture": two_norms or s.kv_heads > 1,
                "num_kv_heads": s.kv_heads,
                "num_ln_in_parallel_attn": 1 + two_norms,
            }
        case "mpt":
            alibi = {
                "alibi": s.attention__max_alibi_bias > 0,
                "alibi_bias_max": s.attention__max_alibi_bias,
            }
            return {"attn_config": alibi | {"clip_qkv": s.attention__clamp_kqv}, "no_bias": not biased}
    return {}


def _rope_scaling(s: Settings, tensors: Mapping[str, Stored]) -> Config | None:
    always, short, long = (
        tensors[name].read().tolist() if name in tensors else None for name in ROPE_TENSORS
    )
    trained = s.rope__scaling__original_context_length or s.context_length
    if always or short or long:  # Llama 3's scaling is stored as one divisor for each frequency
        return {
            "rope_type": "longrope",
            "short_factor": always or short,
            "long_factor": always or long,
            "original_max_position_embeddings": trained,
            "attention_factor": 1.0 if always else s.rope__scaling__attn_factor,
        }
    factor = max(s.rope__scaling__factor, s.rope__scale_linear)
    if s.rope__scaling__type == "none" or factor == 1:
        return None
    if s.rope__scaling__type != "yarn":
        return {"rope_type": s.rope__scaling__type or "linear", "factor": factor}
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": trained,
        "attention_factor": s.rope__scaling__yarn_attn_factor,
        "beta_fast": s.rope__scaling__yarn_beta_fast,
        "beta_slow": s.rope__scaling__yarn_beta_slow,
    }
