"""One step's work, as every executor takes it."""

from array import array
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from treadle._cpu import PAGE_TOKENS as PAGE_TOKENS
from treadle._cpu import Sampler

Floats = NDArray[np.float32]


class Span(Struct, gc=False):
    """Rows of one sequence: `tokens[start:stop]`, then `draft`, at consecutive positions from `start`."""

    tokens: "array[int]"
    start: int
    stop: int
    draft: Sequence[int]
    pages: "array[int]"  # position p is in slot p % PAGE_TOKENS of pages[p // PAGE_TOKENS]
    outputs: int  # how many of the last rows give logits
    sampler: Sampler | None


class Backend(Protocol):
    name: str
    instruction_set: str

    def sample(self, spans: list[Span]) -> tuple[list[int], list[float]]:
        """Runs a step. For each output row: the token, or a negative `Sampler` failure, and its logprob."""
        ...

    def logits(self, spans: list[Span]) -> Floats:
        """Runs a step and returns the output rows."""
        ...

    def copy_page(self, source: int, target: int) -> None: ...
