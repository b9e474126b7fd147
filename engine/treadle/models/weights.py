"""Keeps account of a checkpoint's tensors, so that each is used at the right shape or refused by name."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict

from msgspec.structs import replace

from treadle.checkpoint import Tensors
from treadle.checkpoint.views import View
from treadle.errors import CheckpointError

NAMES_SHOWN = 3


class Projection(NamedTuple):
    weight: str
    bias: str | None


class Projections(TypedDict):
    """The keywords of a `Linear` that name its tensors."""

    weights: tuple[str, ...]
    biases: tuple[str, ...]


def stacked(parts: Sequence[Projection]) -> Projections:
    return Projections(
        weights=tuple(part.weight for part in parts), biases=tuple(part.bias for part in parts if part.bias)
    )


class Weights:
    def __init__(self, model: str, tensors: Tensors):
        self._model = model
        self._tensors = tensors
        self._unused = set(tensors.shapes) - set(tensors.views)

    def find_root(self, roots: Sequence[str], module: str) -> str:
        """The root that this checkpoint has `module` under. An adapter may go by any of the others."""
        names = self._tensors.shapes
        found = next(
            (root for root in roots if any(name.startswith(root + module) for name in names)), roots[0]
        )
        for name in names:
            if name.startswith(found):
                self._tensors.aliases |= {
                    root + name.removeprefix(found): name for root in roots if root != found
                }
        return found

    def find_module(self, modules: Sequence[str]) -> str:
        """The one that this checkpoint has. An adapter may go by any of the others."""
        found = next((each for each in modules if f"{each}.weight" in self._tensors.shapes), modules[0])
        self._tensors.aliases |= {f"{each}.weight": f"{found}.weight" for each in modules if each != found}
        return found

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

    def take_projection(
        self, module: str, outputs: int, inputs: int, *, biased: bool, transposed: bool
    ) -> Projection:
        weight = self.take(f"{module}.weight", *((inputs, outputs) if transposed else (outputs, inputs)))
        bias = self.take(f"{module}.bias", outputs) if biased else None
        return Projection(self.view(weight, "transposed", transposed=transposed), bias)

    def take_tied(self, first: str, second: str, *shape: int) -> tuple[str, str]:
        """As in transformers, either tensor stands for both, unless both are stored and they differ."""
        stored = [self.take(name, *shape) for name in (first, second) if name in self._tensors.shapes]
        if len(stored) == 2 and not self._tensors.equal(first, second):
            return first, second
        shared = stored[0] if stored else self.take(first, *shape)
        self._tensors.aliases[second] = shared
        return shared, shared

    def view(self, name: str, label: str, **steps: Any) -> str:
        """The name of a tensor after some of the steps of a `View`."""
        before = self._tensors.views.get(name, View(name))
        if (view := replace(before, **steps)) == before:
            return name
        self._tensors.define(viewed := f"{name} ({label})", view)
        return viewed

    def select(self, name: str, label: str, rows: Sequence[int]) -> str:
        whole = tuple(range(self._tensors.shapes[name][0]))
        return name if tuple(rows) == whole else self.view(name, label, rows=_shared(tuple(rows)))

    def reorder(self, projection: Projection, label: str, rows: Sequence[int]) -> Projection:
        weight, bias = projection
        return Projection(self.select(weight, label, rows), bias and self.select(bias, label, rows))

    def ignore(self, pattern: str) -> None:
        self._unused = {name for name in self._unused if not re.search(pattern, name)}

    def refuse_unused(self) -> None:
        if names := sorted(name for name in self._unused if not self._tensors.is_dispensable(name)):
            more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
            raise CheckpointError(
                f"{self._model}: config.json gives no use for tensor {', '.join(names[:NAMES_SHOWN])}{more}"
            )


@lru_cache(maxsize=8)
def _shared(rows: tuple[int, ...]) -> tuple[int, ...]:
    """Every layer has the same orders, and one copy of each will do."""
    return rows
