"""Evens out the inputs of a product before it is quantised, with no text to calibrate on.

After a rotation, a block's error is the size of its weights times the size of its activations. A few of a
gated product's outputs are far larger than the rest, and its weights show which. Moving the square root of
that excess from each activation into its weights makes the error least.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.batch import Floats
from treadle.backends.program import Linear, Program
from treadle.checkpoint import Tensors

ROWS_AT_ONCE = 128
FURTHEST = 16  # from the usual factor, either way, since the sizes are guesses
TINY = np.float32(1e-12)


def gated_feeders(program: Program) -> dict[Linear, Linear]:
    """Each product that takes a gated one's result as it is, with that one."""
    pairs = pairwise(program.linears)
    return {op: fed for fed, op in pairs if fed.gated and fed.target == op.source and not op.norm}


def expected_sizes(gated: Linear, tensors: Tensors) -> Floats:
    """Of each output, up to a common factor, if the inputs are all alike before their norm's weight."""
    gains = np.square(tensors.read(gated.norm.weight), dtype=np.float32) if gated.norm else np.float32(1)
    gates, values = (
        np.sqrt(np.concatenate([(part * gains).sum(axis=1) for part in _squares(tensors.read(name))]))
        for name in gated.weights
    )
    sizes: Floats = gates * values
    return sizes


def weight_factors(sizes: Floats, weights: NDArray[Any]) -> Floats:
    """What each column is multiplied by, and its input divided by."""
    columns = np.sqrt(sum(part.sum(axis=0) for part in _squares(weights)))
    factors = np.sqrt((sizes + TINY) / (columns + TINY))
    relative: Floats = factors / np.median(factors)
    return relative.clip(1 / FURTHEST, FURTHEST)


def _squares(weights: NDArray[Any]) -> Iterator[Floats]:
    """For numpy's own sums, which unlike a matrix product round alike whatever the threads."""
    for first in range(0, len(weights), ROWS_AT_ONCE):
        yield np.square(weights[first : first + ROWS_AT_ONCE].astype(np.float32))
