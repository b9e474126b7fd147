"""A folder's quantisation settings, and its quantised layers as ordinary weights."""

from pathlib import Path
from typing import Any, NoReturn

from msgspec import Struct

from treadle.checkpoint.config import Config
from treadle.checkpoint.files import checked, read_json
from treadle.checkpoint.formats import exl2, gptq
from treadle.checkpoint.formats.layers import Layer
from treadle.checkpoint.stored import Stored, fuse, transposed
from treadle.errors import CheckpointError

# Where the settings were before config.json held them.
QUANTISATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
METHODS = ("gptq", "awq", "auto-round", "exl2")
# The layouts of each method, and whether a GPTQ layer's zero points are stored one less than they are.
GPTQ_FORMATS = {"gptq": True, "gptq_v2": False}
AUTO_ROUND_FORMATS = {
    "auto_round:auto_gptq": True,
    "auto_round:gptq": True,
    "auto_round:gptqmodel": False,
    "auto_round:exllamav2": False,
    "auto_round:auto_awq": False,
    "auto_round:awq": False,
    "auto_round": False,
}
# Settings that would change the maths unless they are off.
UNSUPPORTED = ("is_marlin_format", "rotation", "rotation_config", "hadamard_config", "adapter")
FUSED_FAMILIES: dict[str, dict[str, tuple[str, ...]]] = {
    "phi3": {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")},
    "glm": {"gate_up_proj": ("gate_proj", "up_proj")},
    "glm4": {"gate_up_proj": ("gate_proj", "up_proj")},
}


class _Settings(Struct):
    quant_method: str = "gptq"
    group_size: int = -1
    q_group_size: int = -1
    checkpoint_format: str | None = None
    format: str | None = None
    version: str | float = "gemm"
    packing_format: str | None = None
    backend: str | None = None
    data_type: str = "int"
    act_bits: int = 16


class Quantisation:
    """Refuses what it cannot read before any weights are downloaded."""

    def __init__(self, model: str, config: Config, folder: Path):
        self._model, self._config = model, config
        given = _given_settings(model, config, folder)
        self._declared = bool(given)
        # Other methods give these names other types, so the method is looked at first.
        method = str(given.get("quant_method", "gptq")).lower().removeprefix("intel/")
        if method not in METHODS:
            raise CheckpointError(
                f"{model} is quantised with {method}, which is not supported; "
                f"supported: {', '.join(METHODS)} and GGUF"
            )
        settings = checked(given, _Settings, f"{model}: quantization_config")
        for name in filter(given.get, UNSUPPORTED):
            self._refuse(name, given[name])
        if not settings.data_type.startswith("int"):
            self._refuse("data_type", settings.data_type)
        if settings.act_bits < 16:
            self._refuse("act_bits", settings.act_bits)
        self._group_size = max(settings.group_size, settings.q_group_size)
        self._zeros_are_one_less = False
        if method == "gptq":
            layout = settings.checkpoint_format or settings.format or "gptq"
            self._zeros_are_one_less = self._choice("checkpoint_format", layout, GPTQ_FORMATS)
        elif method == "auto-round":
            older = settings.backend if settings.backend != "auto" else None
            layout = settings.packing_format or older or "auto_round:auto_gptq"
            self._zeros_are_one_less = self._choice("packing_format", layout, AUTO_ROUND_FORMATS)
        elif method == "awq":
            self._choice("version", settings.format or str(settings.version), {"gemm": False})

    def weights(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """Replaces each quantised layer's tensors by a `.weight`."""
        family = self._config["model_type"]
        for name in [name for name in tensors if name.endswith((".qweight", ".q_weight"))]:
            layer = Layer(self._model, name.rpartition(".")[0], tensors)
            is_head = layer.name == "lm_head"
            if layer.has("weight"):
                raise layer.fault("weight", "is stored both plain and quantised")
            if name.endswith(".q_weight"):
                weight = exl2.read_layer(layer, true_outputs=self._config["vocab_size"] if is_head else None)
            elif self._declared:
                weight = gptq.read_layer(
                    layer, group_size=self._group_size, zeros_are_one_less=self._zeros_are_one_less
                )
            else:
                raise layer.fault("qweight", "is quantised, but config.json has no quantization_config")
            is_conv1d = family == "gpt2" and not is_head
            tensors[f"{layer.name}.weight"] = transposed(weight) if is_conv1d else weight
        for fused, pieces in FUSED_FAMILIES.get(family, {}).items():  # which EXL2 stores apart
            fuse(tensors, fused, pieces)
        return tensors

    def _choice(self, setting: str, value: str, choices: dict[str, bool]) -> bool:
        if value.lower() not in choices:
            self._refuse(setting, value, f"; supported: {', '.join(choices)}")
        return choices[value.lower()]

    def _refuse(self, setting: str, value: object, hint: str = "") -> NoReturn:
        raise CheckpointError(f"{self._model}: quantisation {setting} {value!r} is not supported{hint}")


def _given_settings(model: str, config: Config, folder: Path) -> dict[str, Any]:
    settings = checked(config.get("quantization_config", {}), dict[str, Any], f"{model}: quantization_config")
    for name, method in QUANTISATION_FILES.items():
        if not settings and (folder / name).exists():
            settings = {"quant_method": method} | read_json(folder / name)
    return {name: value for name, value in settings.items() if value is not None}
