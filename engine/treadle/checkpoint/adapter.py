"""A LoRA adapter, as PEFT saves it. Every tensor and option is used or refused by name."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import numpy as np
import xxhash
from msgspec import Meta, Struct
from numpy.typing import NDArray

from treadle.checkpoint.files import checked, read_json, reading
from treadle.checkpoint.formats.shards import open_shards
from treadle.checkpoint.tensors import Tensors
from treadle.errors import CheckpointError

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"

_PREFIX = "base_model.model."
_FACTOR = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_[AB]\.weight")
# These matter only in training, or say what the tensors say too, such as which modules have any.
_WITHOUT_EFFECT = frozenset(
    """auto_mapping base_model_name_or_path revision peft_version inference_mode lora_dropout runtime_config
    target_modules exclude_modules layers_to_transform layers_pattern megatron_core qalora_group_size
    eva_config loftq_config fan_in_fan_out""".split()  # noqa: SIM905
)
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # The others, such as PiSSA and LoftQ, change the base weights too.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}

Rank = Annotated[int, Meta(ge=1)]
T = TypeVar("T")


class _Config(Struct):
    """The defaults are PEFT's."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None


class LowRank(Struct, frozen=True):
    """weight + up @ down, with every scale folded into `up`."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank]


class Adapter(Struct, frozen=True):
    key: str  # a hash of the content and the scale
    updates: dict[str, LowRank]  # by the name of the checkpoint's tensor, as in `Linear.weights`

    def joined(
        self, names: Sequence[str], shapes: Mapping[str, tuple[int, ...]]
    ) -> tuple[NDArray[np.float32], list[NDArray[np.float32]]]:
        """One `down` for the weights of a product, and an `up` for each, which has ranks of its own."""
        down = np.concatenate([self.updates[name].down for name in names if name in self.updates])
        ups, first = [np.zeros((shapes[name][0], len(down)), np.float32) for name in names], 0
        for name, up in zip(names, ups, strict=True):
            if update := self.updates.get(name):
                end = first + len(update.down)
                up[:, first:end], first = update.up, end
        return down, ups

    @classmethod
    def open(cls, folder: str | Path, tensors: Tensors, scale: float = 1.0) -> Self:
        """Reads an adapter for the model that has `tensors`. Raises `CheckpointError`."""
        reader = _Reader(Path(folder), tensors)
        updates: dict[str, LowRank] = {}
        digest = xxhash.xxh3_128()
        for module in reader.modules():
            names = reader.adapted_weights(module)
            if not updates.keys().isdisjoint(names):
                raise CheckpointError(f"{Path(folder) / WEIGHTS} adapts {module} under another name too")
            views = {name: view for name, view in tensors.views.items() if view.source in names}
            transposed = any(view.transposed for view in views.values())
            update = reader.update(module, tensors.shapes[names[0]][:: -1 if transposed else 1], scale)
            updates |= dict.fromkeys(names, update)
            updates |= {name: LowRank(update.down, view.select(update.up)) for name, view in views.items()}
            for part in (f"{module} {len(update.down)}".encode(), update.down.data, update.up.data):
                digest.update(part)
        return cls(digest.hexdigest(), updates)


class _Reader:
    def __init__(self, folder: Path, base: Tensors):
        self._config_path, self._path, self._base = folder / CONFIG, folder / WEIGHTS, base
        self._config = _checked_config(read_json(self._config_path), self._config_path)
        if not self._path.exists():
            raise CheckpointError(f"{self._path} is missing; only safetensors are supported")
        self._own = Tensors([self._config_path, self._path], open_shards([self._path]))

    def modules(self) -> list[str]:
        modules = set()
        for name in self._own.shapes:
            if factor := _FACTOR.fullmatch(name):
                modules.add(factor[1])
            elif not self._repeats_the_base(name):
                raise self._fault(name, "is not supported: only lora_A and lora_B of linear layers are")
        if not modules:
            raise CheckpointError(f"{self._path} has no LoRA tensors")
        return sorted(modules)

    def adapted_weights(self, module: str) -> list[str]:
        weight = f"{module}.weight"
        names = [name for name in self._names_of(weight) if len(self._base.shapes[name]) == 2]
        if not names or weight == EMBEDDING:
            raise CheckpointError(f"{self._path} adapts {module}, which is no linear layer of this model")
        rescaled = any(view.source in names and not view.keeps_values for view in self._base.views.values())
        if rescaled or ".experts." in module:
            raise CheckpointError(
                f"{self._path} adapts {module}; experts and normalised heads take no adapter"
            )
        return names

    def update(self, module: str, shape: tuple[int, ...], scale: float) -> LowRank:
        config, (outputs, inputs) = self._config, shape
        with reading(self._config_path, re.error):
            rank = _matched(config.rank_pattern, module, config.r)
            alpha = _matched(config.alpha_pattern, module, config.lora_alpha)
        down = self._factor(f"{_PREFIX}{module}.lora_A.weight", (rank, inputs))
        up = self._factor(f"{_PREFIX}{module}.lora_B.weight", (outputs, rank))
        with np.errstate(over="ignore", invalid="ignore"):
            up *= scale * alpha / (math.sqrt(rank) if config.use_rslora else rank)
        if not np.isfinite(up).all():
            raise CheckpointError(
                f"{self._path}: {module} is not finite at lora_alpha {alpha} and scale {scale}"
            )
        return LowRank(down, up)

    def _factor(self, name: str, shape: tuple[int, int]) -> NDArray[np.float32]:
        stored = self._own.shapes.get(name)
        if stored is None:
            raise self._fault(name, "is missing")
        if stored != shape:
            raise self._fault(name, f"is {list(stored)}, but the model and {CONFIG} imply {list(shape)}")
        values = self._own.read(name).astype(np.float32)
        if not np.isfinite(values).all():
            raise self._fault(name, "has values that are not finite")
        return values

    def _names_of(self, weight: str) -> list[str]:
        """A tied head may go by the embedding's name. Updates apply to products, so the lookup is spared."""
        names = [HEAD, EMBEDDING] if weight == HEAD else [weight]
        names += [alias] if (alias := self._base.aliases.get(weight)) else []
        return [name for name in names if name in self._base.shapes]

    def _repeats_the_base(self, name: str) -> bool:
        """PEFT saves the head and the embedding themselves beside an adapter of the head."""
        weights = self._names_of(name.removeprefix(_PREFIX).replace(".base_layer.", "."))
        return bool(weights) and np.array_equal(
            self._own.read(name).astype(np.float32), self._base.read(weights[0]).astype(np.float32)
        )

    def _fault(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._path}: tensor {name} {problem}")


def _checked_config(options: dict[str, Any], path: Path) -> _Config:
    """PEFT's other options are all off when they are empty, and so are any that it may add."""
    for name, value in options.items():
        is_known = name in _WITHOUT_EFFECT or name in _Config.__struct_fields__
        if value and not is_known and value not in _SUPPORTED_VALUES.get(name, ()):
            raise CheckpointError(f"{path}: {name} {value!r} is not supported")
    return checked(options, _Config, path)


def _matched(patterns: Mapping[str, T] | None, module: str, default: T) -> T:
    """As in PEFT, the first pattern that matches the end of the module's name, from a dot."""
    found = (
        value for pattern, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", module)
    )
    return next(found, default)
