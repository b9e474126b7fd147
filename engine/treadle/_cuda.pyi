"""Tensors are contiguous and on the runner's device, and it keeps them alive. See ext/cuda/kernels.h."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

PAGE_TOKENS: int
PANEL: int
PACKED_UNIT: float
CHUNK: int
MAX_HEAD_WIDTH: int
MAX_RANK: int
LEAST_SLOT_ROWS: int
CANDIDATES: int

def device_count() -> int:
    """Raises RuntimeError, with the driver's reason, if there is none."""

def compiled_architecture(device: int, /) -> int:
    """Of the kernels that this GPU would run, such as 90. Raises RuntimeError if it can run none."""

class CacheShape:
    padded_width: int
    record_floats: int
    layer_bytes: int  # of one page
    def __init__(
        self, heads: int, kv_heads: int, head_width: int, key_bits: int, value_bits: int, /
    ) -> None: ...

class Runner:
    """A step is `begin`, then `replay` or else each op in turn, then `end` and `wait`."""

    busy_seconds: float
    def __init__(
        self,
        device: int,
        shape: CacheShape,
        *,
        rows: int,
        pages: int,
        vocabulary: int,
        records: int,
        sums: Tensor | None,
        arrivals: Tensor | None,
        overlaps: bool,
    ) -> None: ...
    def add_gather(
        self,
        kept: bool,
        table: Tensor,
        width: int,
        output: Any,
        scale: float,
        by_position: bool,
        accumulate: bool,
        /,
    ) -> None: ...
    def add_product(
        self,
        *,
        kept: bool,
        weights: Any,
        operand: Tensor,
        squares: Tensor | None,
        norm_width: int,
        norm_epsilon: float,
        bias: Tensor | None,
        gated: bool,
        accumulate: bool,
        output: Any,
        adapter_entry: int,
        lowered: Tensor | None,
        update: Tensor | None,
        activation: int,
        limit: float,
    ) -> None: ...
    def add_normalise(
        self, kept: bool, source: Tensor, norm: Any, accumulate: bool, output: Any, /
    ) -> None: ...
    def add_experts(
        self, kept: bool, mixture: Any, routes: Tensor, operand: Tensor, output: Any, /
    ) -> None: ...
    def add_turns(self, frequencies: Tensor, pairs: int, magnitude: float, turns: Tensor, /) -> None: ...
    def add_store(
        self,
        cache: Tensor,
        layer: int,
        heads: Tensor,
        turns: Tensor,
        pairs: int,
        norm: Any,
        centres: Tensor | None,
        queries: Tensor,
        /,
    ) -> None: ...
    def add_attend(
        self,
        cache: Tensor,
        layer: int,
        queries: Tensor,
        output: Any,
        scale: float,
        window: int,
        soft_cap: float,
        slopes: Tensor | None,
        /,
    ) -> None: ...
    def add_select(self, logits: Tensor, /) -> None: ...
    def begin(
        self,
        spans: list[Any],
        vocabulary: int,
        adapters: Sequence[int],
        stream: int,
        long_rows: int | None,
        /,
    ) -> None:
        """`adapters` is empty, or the address of each span's table. Long spans are left out of attention."""

    def replay(self) -> None: ...
    def launch(self, op: int, /) -> None: ...
    def end(self) -> None: ...
    def wait(self) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float32]]:
        """Each kept row's best tokens, their logits, and its log-sum-exp."""

    def unpack(self, op: int, rows: Tensor, /) -> None: ...
    def finish(self, op: int, sums: Tensor, /) -> None: ...
    def read_cache(self, op: int, span: int, keys: Tensor, values: Tensor, /) -> None: ...
