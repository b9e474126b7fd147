"""config.json and generation_config.json, in one layout whichever transformers wrote them."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from treadle.checkpoint.files import checked, read_json
from treadle.request import Sampling

Config = dict[str, Any]
Size = Annotated[int, Meta(ge=1, lt=2**31)]

ROPE_SETTINGS_AT_TOP_LEVEL = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
# Older families have names of their own. Llama's wins where a file has both.
OTHER_NAMES = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "num_hidden_layers": ("n_layer", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_local_experts": ("num_experts",),
    "max_position_embeddings": ("n_positions", "max_seq_len", "model_max_length", "seq_length"),
    "rope_theta": ("rotary_emb_base",),
    "partial_rotary_factor": ("rotary_pct",),
}
# For these a null turns off what is on by default.
NULLABLE = ("sliding_window", "num_key_value_heads", "final_logit_softcapping", "attn_logit_softcapping")
GEMMA3_TEXT = {"vocab_size": 262208, "max_position_embeddings": 131072}


class _Common(Struct):
    """What is read before the family is known. The defaults are those of transformers' Llama."""

    model_type: str
    vocab_size: Size = 32000
    max_position_embeddings: Size = 2048
    rope_scaling: Config | None = None
    rope_parameters: Config | None = None


class _Stretch(Struct):
    rope_type: str
    factor: Annotated[float, Meta(gt=0, le=1e4)] = 1
    original_max_position_embeddings: Size | None = None
    short_factor: list[float] | None = None
    long_factor: list[float] | None = None


class _Stops(Struct):
    eos_token_id: int | list[int] | None = None


def read_config(path: Path) -> Config:
    return normalised(read_json(path), path)


def normalised(settings: Config, path: Path) -> Config:
    """The layout of transformers 5: all of RoPE is under `rope_parameters`. Most nulls are left out."""
    if settings.get("model_type") == "gemma3":
        text = checked(settings.get("text_config"), Config, f"{path}: text_config")
        settings = GEMMA3_TEXT | text | _without_nulls(settings) | {"model_type": "gemma3_text"}
    config = _without_nulls(settings)
    for name, others in OTHER_NAMES.items():
        for other in filter(config.__contains__, others):
            config.setdefault(name, config[other])
    common = checked(config, _Common, path)
    rope = {name: config.pop(name) for name in ROPE_SETTINGS_AT_TOP_LEVEL if name in config}
    original = {name: rope[name] for name in rope.keys() & {"original_max_position_embeddings"}}
    rope |= _without_nulls(common.rope_scaling or common.rope_parameters or {}) | original  # as transformers
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if common.model_type == "phi3" and rope["rope_type"] in ("su", "yarn"):  # its earlier names
        rope["rope_type"] = "longrope"
    config.pop("rope_scaling", None)
    if "torch_dtype" in config:
        config.setdefault("dtype", config.pop("torch_dtype"))
    return config | {
        "vocab_size": common.vocab_size,
        "max_position_embeddings": common.max_position_embeddings,
        "rope_parameters": rope,
    }


def contexts_of(config: Config, source: object) -> tuple[int, int]:
    """The default context, and the longest. They differ where LongRoPE has other factors for long ones."""
    trained, rope = config["max_position_embeddings"], checked(config["rope_parameters"], _Stretch, source)
    original = rope.original_max_position_embeddings or trained
    if rope.rope_type == "yarn" and rope.original_max_position_embeddings:
        trained = max(trained, int(original * rope.factor))
    return (min(original, trained) if rope.short_factor != rope.long_factor else trained), trained


def eos_ids_of(settings: Config, path: Path) -> list[int]:
    ids = checked(settings, _Stops, path).eos_token_id
    return [ids] if isinstance(ids, int) else ids or []


def sampling_of(generation: Config, path: Path) -> Sampling:
    if generation.get("do_sample") is False:
        generation = generation | {"temperature": 0}
    if generation.get("top_k") == -1:  # vLLM's way to turn it off
        generation = generation | {"top_k": 0}
    if suppressed := generation.get("suppress_tokens"):
        generation = generation | {"banned_tokens": suppressed}
    return checked(generation, Sampling, path)


def _without_nulls(settings: Config) -> Config:
    return {name: value for name, value in settings.items() if value is not None or name in NULLABLE}
