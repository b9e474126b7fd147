"""A Program's stages, one a GPU, with their cache. A step passes through them in turn."""

from collections.abc import Set
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends.batch import Floats, Span
from treadle.backends.cuda import fast_prefill
from treadle.backends.cuda.adapters import BoundAdapter
from treadle.backends.cuda.fast_prefill import LONG_ROWS, rows_of
from treadle.backends.cuda.holdings import Holdings, cache_shape
from treadle.backends.cuda.stage import Stage
from treadle.backends.program import LOGITS, Attend, Linear, Program
from treadle.options import Options


class Pipeline:
    def __init__(
        self,
        program: Program,
        parts: list[tuple[Holdings, range]],
        options: Options,
        *,
        pages: int,
        rows: int,
    ):
        self._program, self._parts = program, parts
        self._width = program.buffers[LOGITS]
        self._fast = options.prefill == "fast"
        # The libraries' attention is used only where every layer's is plain.
        self._flash = all(op.scoring.is_plain for op in program.ops if isinstance(op, Attend))
        self._shape = cache_shape(program.attention, options.cache_format)
        self.caches = []
        for holdings, ops in parts:
            layers = sum(isinstance(program.ops[index], Attend) for index in ops)
            # A stage with no layer still tells its runner how many pages there are.
            self.caches.append(
                holdings.card.empty((pages, max(layers, 1), self._shape.layer_bytes), torch.uint8)
            )
        self._bind(rows, frozenset())

    def allow(self, adapted: Set[Linear]) -> None:
        """Only these products look for an adapter, and only in steps that have one."""
        if not adapted <= self._adapted:
            self._bind(self._rows, self._adapted | adapted)

    def run(self, spans: list[Span]) -> tuple[NDArray[np.int32], Floats, Floats]:
        """Returns each output row's best tokens, their logits, and its log-sum-exp."""
        counts = list(map(rows_of, spans))
        if (rows := sum(counts)) > self._rows:
            self._bind(rows, self._adapted)
        fast = self._fast and max(counts) >= LONG_ROWS
        flash = fast and self._flash
        vocabulary = next((span.sampler.vocabulary for span in spans if span.sampler), self._width)
        adapters = cast(list[BoundAdapter | None], [span.adapter for span in spans] if self._adapted else [])
        for index, stage in enumerate(self.stages):
            if index:  # PyTorch makes each GPU's stream wait for the other's
                for source, target in zip(self.stages[index - 1].outputs, stage.inputs, strict=True):
                    target[:rows].copy_(source[:rows])
            tables = [adapter.tables[index] if adapter else 0 for adapter in adapters]
            stage.runner.begin(spans, vocabulary, tables, stage.card.stream(), LONG_ROWS if flash else None)
            if fast:
                fast_prefill.run(stage, spans, flash=flash)
            else:
                stage.runner.replay()
            stage.runner.end()
        for stage in self.stages[:-1]:
            stage.runner.wait()
        return self.stages[-1].runner.wait()

    def whole_rows(self, rows: list[int] | slice) -> Floats:
        """Logits of the last step, which stay on the GPU until the next."""
        [logits] = self.stages[-1].outputs
        return logits[rows, : self._width].to("cpu", copy=True).contiguous().numpy()

    def _bind(self, rows: int, adapted: Set[Linear]) -> None:
        self.stages = [
            Stage(holdings, self._program, ops, shape=self._shape, cache=cache, rows=rows, adapted=adapted)
            for (holdings, ops), cache in zip(self._parts, self.caches, strict=True)
        ]
        self._rows, self._adapted = rows, adapted
