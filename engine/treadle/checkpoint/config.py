"""config.json and generation_config.json, in one layout whichever transformers wrote them."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from treadle.checkpoint.files import checked, read_json
from treadle.request import Sampling

Config = dict[str, Any]
Size = Annotated[int, Meta(ge=1, lt=2**31)]

ROPE_SETTINGS_AT_TOP_LEVEL = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


class _Common(Struct):
    """What is read before the family is known. The defaults are those of transformers' Llama."""

    model_type: str
    vocab_size: Size = 32000
    max_position_embeddings: Size = 2048
    rope_scaling: Config | None = None
    rope_parameters: Config | None = None


class _Stops(Struct):
    eos_token_id: int | list[int] | None = None


def read_config(path: Path) -> Config:
    return normalised(read_json(path), path)


def normalised(settings: Config, path: Path) -> Config:
    """The layout of transformers 5: all of RoPE is under `rope_parameters`. Nulls are left out."""
    config = _without_nulls(settings)
    common = checked(config, _Common, path)
    rope = {name: config.pop(name) for name in ROPE_SETTINGS_AT_TOP_LEVEL if name in config}
    rope |= _without_nulls(common.rope_scaling or common.rope_parameters or {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    config.pop("rope_scaling", None)
    if "torch_dtype" in config:
        config.setdefault("dtype", config.pop("torch_dtype"))
    return config | {
        "vocab_size": common.vocab_size,
        "max_position_embeddings": common.max_position_embeddings,
        "rope_parameters": rope,
    }


def eos_ids_of(settings: Config, path: Path) -> list[int]:
    ids = checked(settings, _Stops, path).eos_token_id
    return [ids] if isinstance(ids, int) else ids or []


def sampling_of(generation: Config, path: Path) -> Sampling:
    if generation.get("do_sample") is False:
        generation = generation | {"temperature": 0}
    if generation.get("top_k") == -1:  # vLLM's way to turn it off
        generation = generation | {"top_k": 0}
    return checked(generation, Sampling, path)


def _without_nulls(settings: Config) -> Config:
    return {name: value for name, value in settings.items() if value is not None}
