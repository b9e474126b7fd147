"""One step's work, as every executor takes it."""

from array import array
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from treadle._cpu import PAGE_TOKENS as PAGE_TOKENS
from treadle._cpu import Sampler
from treadle.checkpoint.adapter import Adapter
from treadle.events import Gpu

Floats = NDArray[np.float32]


class Outcome(Struct, gc=False):
    """What the sampler found at one output row, besides the token."""

    state: float | None  # Mirostat's, once the token is drawn
    top: list[tuple[int, float]]  # the `top_logprobs` likeliest tokens under the model's own distribution
    branches: list[tuple[int, float, float]]  # for beams: token, score, and the model's own logprob
    # If the sampler traces: token, the model's own logprob, final probability, and what removed it or "".
    trace: list[tuple[int, float, float, str]] | None = None


class Steering(Struct):
    """The controls that change from step to step. Most spans need none."""

    masks: NDArray[np.int32] | None = None  # [outputs, words]; bit t % 32 of word t // 32 allows token t
    excluded: Sequence[int] = ()  # at the first output row
    discarded: int = 0  # tokens dropped from the context, which still count towards a position's draw
    state: float | None = None  # Mirostat's before the first output row; None at the start
    guided: bool = False  # the next span is the negative prompt's, and its rows get this span's tokens
    outcomes: list[Outcome] = []  # set by `Backend.sample`, one for each output row


class Span(Struct, gc=False):
    """Rows of one sequence: `tokens[start:stop]`, then `draft`, at consecutive positions from `start`."""

    tokens: "array[int]"
    start: int
    stop: int
    draft: Sequence[int]
    pages: "array[int]"  # position p is in slot p % PAGE_TOKENS of pages[p // PAGE_TOKENS]
    outputs: int  # how many of the last rows give logits
    sampler: Sampler | None
    steering: Steering | None = None
    adapter: object | None = None  # from `Backend.bind`


class Backend(Protocol):
    name: str
    instruction_set: str

    def sample(self, spans: list[Span]) -> tuple[list[int], list[float]]:
        """Runs a step. For each output row: the token, or a negative `Sampler` failure, and its logprob.

        Where `tokens` already holds a row's next token, that one is scored and nothing is drawn.
        """
        ...

    def logits(self, spans: list[Span]) -> Floats:
        """Runs a step and returns the output rows."""
        ...

    def copy_page(self, source: int, target: int) -> None: ...

    def save_page(self, page: int) -> Callable[[], None]:
        """Copies a page's content aside, and returns the function that puts it back."""
        ...

    def bind(self, adapter: Adapter) -> object:
        """The adapter in this executor's layout. Its memory goes with the last reference to it."""
        ...

    def gpus(self) -> tuple[Gpu, ...]:
        """Asked after every step, so it must be quick."""
        ...
