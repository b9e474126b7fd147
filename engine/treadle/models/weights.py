"""Keeps account of a checkpoint's tensors, so that each is used at the right shape or refused by name."""

from typing import TypedDict

import numpy as np

from treadle.checkpoint import Tensors
from treadle.errors import CheckpointError

NAMES_SHOWN = 3


class Projections(TypedDict):
    """The keywords of a `Linear` that name its tensors."""

    weights: tuple[str, ...]
    biases: tuple[str, ...]


class Weights:
    def __init__(self, model: str, tensors: Tensors):
        self._model = model
        self._tensors = tensors
        self._unused = set(tensors.shapes)

    def take(self, name: str, *shape: int) -> str:
        """Checks a tensor, counts it as used and returns its name."""
        stored = self._tensors.shapes.get(name)
        if stored is None:
            raise CheckpointError(f"{self._model}: tensor {name} is missing")
        if stored != shape:
            raise CheckpointError(
                f"{self._model}: tensor {name} is {list(stored)}, but its config implies {list(shape)}"
            )
        self._unused.discard(name)
        return name

    def take_projections(
        self, module: str, inputs: int, outputs: dict[str, int], biased: bool
    ) -> Projections:
        """The linear layers of `module` that read one input. `outputs` has their names and widths."""
        layers = [(f"{module}.{name}", width) for name, width in outputs.items()]
        return Projections(
            weights=tuple(self.take(f"{layer}.weight", width, inputs) for layer, width in layers),
            biases=tuple(self.take(f"{layer}.bias", width) for layer, width in layers if biased),
        )

    def take_tied(self, first: str, second: str, *shape: int) -> tuple[str, str]:
        """As in transformers, either tensor stands for both, unless both are stored and they differ."""
        stored = [self.take(name, *shape) for name in (first, second) if name in self._tensors.shapes]
        if len(stored) == 2 and not np.array_equal(self._tensors.read(first), self._tensors.read(second)):
            return first, second
        shared = stored[0] if stored else self.take(first, *shape)
        return shared, shared

    def ignore(self, suffix: str) -> None:
        self._unused = {name for name in self._unused if not name.endswith(suffix)}

    def refuse_unused(self) -> None:
        if names := sorted(self._unused):
            more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
            raise CheckpointError(
                f"{self._model}: config.json gives no use for tensor {', '.join(names[:NAMES_SHOWN])}{more}"
            )
