"""The factors of backends/balance.py, folded into the weights on both sides, so that no kernel sees them."""

from collections.abc import Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.balance import expected_sizes, gated_feeders, weight_factors
from treadle.backends.batch import Floats
from treadle.backends.packing import end_to_end
from treadle.backends.program import Linear, Program
from treadle.checkpoint import Tensors


class Balancing:
    def __init__(self, program: Program, tensors: Tensors, rounded: Set[Linear]):
        """`rounded` are the products whose weights Treadle quantises itself."""
        self._tensors = tensors
        self._feeders = {
            op: gated
            for op, gated in gated_feeders(program).items()
            if {op, gated} <= rounded and not gated.biases
        }
        self._fed = {gated: op for op, gated in self._feeders.items()}
        self._factors: dict[Linear, Floats] = {}

    def to_inputs(self, op: Linear, matrix: NDArray[Any]) -> NDArray[Any]:
        return matrix * self._factors_of(op) if op in self._feeders else matrix

    def to_outputs(self, op: Linear, matrix: NDArray[Any], first: int = 0) -> NDArray[Any]:
        """The matrix has the product's stacked outputs, from `first` on."""
        if op not in self._fed:
            return matrix
        divisors = self._factors_of(self._fed[op]).repeat(2)
        divisors[::2] = 1  # the gates
        divided: Floats = matrix / divisors[first : first + len(matrix), None]
        return divided

    def _factors_of(self, op: Linear) -> Floats:
        if op not in self._factors:
            sizes = expected_sizes(self._feeders[op], self._tensors)
            factors = weight_factors(sizes, end_to_end([self._tensors.read(name) for name in op.weights]))
            self._factors[op] = np.nan_to_num(factors, nan=1)  # so that the weights at fault are named
        return self._factors[op]
