"""A stored tensor, rearranged as a model's ops need it."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class View(Struct, frozen=True):
    """The steps are taken in the order of the fields."""

    source: str
    transposed: bool = False  # it is stored [inputs, outputs]
    rows: tuple[int, ...] | None = None  # the outputs to keep, in their new order
    zeroed: tuple[int, ...] = ()  # outputs, by their new places
    unit_rows: bool = False  # each row is divided by its length
    shift: float = 0  # added to every value
    gain: float = 1

    @property
    def keeps_values(self) -> bool:
        return not (self.zeroed or self.unit_rows or self.shift) and self.gain == 1

    def shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        shape = stored[::-1] if self.transposed else stored
        return shape if self.rows is None else (len(self.rows), *shape[1:])

    def select(self, by_output: NDArray[Any]) -> NDArray[Any]:
        """The chosen rows of anything that has a row for each output, such as codes or scales."""
        return by_output if self.rows is None else by_output[list(self.rows)]

    def of(self, stored: NDArray[Any]) -> NDArray[Any]:
        values = np.ascontiguousarray(self.select(stored.T if self.transposed else stored))
        if self.keeps_values:
            return values
        values = values.astype(np.float32)
        values[list(self.zeroed)] = 0
        if self.unit_rows:
            values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
        values += self.shift
        values *= self.gain
        return values
