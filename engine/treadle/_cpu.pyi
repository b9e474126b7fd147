from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS: int
PANEL_COLUMNS: int
BLOCK_INPUTS: int
MAX_HEAD_WIDTH: int
CANDIDATES: int
NON_FINITE_LOGITS: int
NO_TOKEN_ALLOWED: int

def instruction_sets() -> list[str]:
    """Those that this processor runs, best first."""

def sample(
    logits: NDArray[np.float32], spans: list[Any], instruction_set: str | None = None
) -> tuple[list[int], list[float]]:
    """`Backend.sample` for logits computed elsewhere, which it overwrites."""

def sample_candidates(
    tokens: NDArray[np.int32],
    logits: NDArray[np.float32],
    log_totals: NDArray[np.float32],
    spans: list[Any],
    fetch: Callable[[list[int]], NDArray[np.float32]],
) -> tuple[list[int], list[float]]:
    """`Backend.sample` from the best `CANDIDATES` logits of each row, in order, with ties to the lower token.

    A log total is the row's log-sum-exp over `Sampler.vocabulary`, and is not finite if a logit is not.
    `fetch` is called at most once, with ascending row numbers, for the whole rows that the candidates cannot
    decide, which are then overwritten. The result is the same whichever way a row went.
    """

def longest_repeat(tokens: array[int], limit: int) -> tuple[int, int]:
    """The length of the longest ending that occurred before, and the position that followed it there."""

class TokenSet:
    def __init__(self, tokens: Sequence[int], vocabulary: int, /) -> None: ...

class Sampler:
    """Settings are the fields in ext/cpu/sampling/sampler.h. One that is left out, or None, is neutral."""

    vocabulary: int  # logits from here on are padding
    logprobs: bool  # these two may be changed between steps
    trace: int
    def __init__(self, *, vocabulary: int, **settings: Any) -> None: ...

class Matrix:
    nbytes: int
    def __init__(
        self, outputs: int, inputs: int, bits: int, group: int, has_offsets: bool, rotated: bool
    ) -> None: ...

class CacheShape:
    page_bytes: int
    def __init__(
        self, layers: int, heads: int, kv_heads: int, head_width: int, key_bits: int, value_bits: int
    ) -> None: ...

class Processor:
    """One instruction set's kernels, and threads to run them."""

    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def quantise(
        self, weights: NDArray[np.float32], bits: int, group: int, has_offsets: bool, rotated: bool
    ) -> tuple[NDArray[Any], NDArray[np.float32], NDArray[np.float32] | None]:
        """Codes, scales and offsets. Overwrites the weights."""

class Adapter: ...
class Linear: ...
class Norm: ...

class Runner:
    seconds: list[float]  # spent so far in each kind of op, in the order of `Op`
    def __init__(
        self,
        processor: Processor,
        widths: Sequence[int],
        shape: CacheShape,
        cache: NDArray[np.uint8],
    ) -> None: ...
    def add_embed(
        self,
        target: int,
        table: NDArray[Any],
        scale: float = 1,
        by_position: bool = False,
        accumulate: bool = False,
    ) -> None: ...
    def add_packed_embed(
        self, target: int, matrix: Matrix, panels: NDArray[np.uint8], rows: int, scale: float, /
    ) -> None: ...
    def linear(
        self,
        source: int,
        target: int,
        matrix: Matrix,
        panels: NDArray[np.uint8],
        *,
        permutation: NDArray[np.int32] | None = None,
        norm_weight: NDArray[np.float32] | None = None,
        norm_epsilon: float = 0,
        balance: NDArray[np.float32] | None = None,
        bias: NDArray[np.float32] | None = None,
        gated: bool = False,
        accumulate: bool = False,
        activation: int = 0,
        limit: float = 0,
    ) -> Linear:
        """This and the next are for the same runner's `add_` methods, since it keeps their arrays alive."""

    def norm(
        self, weight: NDArray[np.float32], bias: NDArray[np.float32] | None, epsilon: float, centred: bool, /
    ) -> Norm: ...
    def add_linear(self, linear: Linear, /) -> None: ...
    def add_normalise(self, source: int, target: int, norm: Norm, accumulate: bool, /) -> None: ...
    def add_experts(
        self, routes: int, ups: list[Linear], downs: list[Linear], chosen: int, renormalises: bool, /
    ) -> None: ...
    def add_rotate_and_store(
        self,
        source: int,
        layer: int,
        frequencies: Sequence[float],
        magnitude: float,
        head_norms: list[Norm],
        key_centres: NDArray[np.float32] | None,
        /,
    ) -> None: ...
    def add_attend(
        self,
        source: int,
        target: int,
        layer: int,
        scale: float,
        window: int,
        soft_cap: float,
        slopes: NDArray[np.float32] | None,
        /,
    ) -> None: ...
    def add_keep_outputs(self, buffers: Sequence[int], /) -> None: ...
    def new_adapter(self) -> Adapter: ...
    def adapt(self, adapter: Adapter, op: int, down: NDArray[np.float32], up: NDArray[np.float32], /) -> None:
        """Adds up @ down to an op. `down` includes the norm's weight, and `up` is in panel order."""
    def sample(self, spans: list[Any], /) -> tuple[list[int], list[float]]: ...
    def logits(self, spans: list[Any], /) -> NDArray[np.float32]: ...
