"""Binds the ops that one GPU runs to its native runner."""

import os
from collections.abc import Set
from typing import assert_never

import torch
from msgspec import Struct
from torch import Tensor

from treadle import _cuda
from treadle._cuda import CHUNK, PANEL
from treadle.backends.cuda.dataflow import needs_of
from treadle.backends.cuda.holdings import Holdings
from treadle.backends.packing import round_up
from treadle.backends.program import LOGITS, Attend, Embed, KeepOutputs, Linear, Program, RotateAndStore

# For each KV head, how many sums over a split a step can keep apart. Queries that find no room are attended
# by one warp each, which is slower and gives the same bits.
RECORDS = 4096


class Output(Struct, frozen=True):
    """As in ext/cuda/kernels.h."""

    stride: int
    values: Tensor | None
    operand: Tensor | None
    squares: Tensor | None
    gain: Tensor | None


class Product(Struct, frozen=True):
    op: Linear
    operand: Tensor


class Stage:
    def __init__(
        self,
        holdings: Holdings,
        program: Program,
        ops: range,
        *,
        shape: _cuda.CacheShape,
        cache: Tensor,  # [page, layer, bytes]
        rows: int,
        adapted: Set[Linear],
    ):
        self.holdings, self.card, self.attention = holdings, holdings.card, program.attention
        self._program, self._cache, self._rows, self._adapted = program, cache, rows, adapted
        self._kept: tuple[str, ...] = ()
        self._layers = 0
        self.runner = _cuda.Runner(
            self.card.index,
            shape,
            rows=rows,
            pages=len(cache),
            vocabulary=program.buffers[LOGITS],
            records=RECORDS,
            overlaps=os.environ.get("TREADLE_CUDA_OVERLAP") != "0",
        )
        # One entry for each of the runner's ops: what fast prefill needs to do it otherwise, if it can.
        self.launches: list[Product | Output | None] = [None]

        attention, buffer = self.attention, holdings.buffer
        self._turns = buffer("turns", rows, attention.head_width)
        self.queries = buffer("queries", rows, attention.heads, shape.padded_width, dtype=torch.bfloat16)
        self._records = buffer("records", RECORDS, attention.kv_heads, shape.record_floats)
        self._arrivals = buffer("arrivals", RECORDS, attention.kv_heads, dtype=torch.int32, zeroed=True)
        self.runner.add_turns(
            self.card.upload(torch.tensor(attention.frequencies, dtype=torch.float32)), self._turns
        )

        self.inputs = self._live_at(ops.start)
        for index in ops:
            self._add(index)
        self.outputs = self._live_at(ops.stop)
        if ops.stop == len(program.ops):
            self.runner.add_select(self._values(LOGITS))
            self.launches.append(None)
        self.card.synchronise()  # kernels read their weights without waiting

    def _add(self, index: int) -> None:
        runner, widths = self.runner, self._program.buffers
        match op := self._program.ops[index]:
            case Embed():
                runner.add_gather(
                    False, self.holdings.table(op.table), widths[op.target], self._made(op.target, index)
                )
                self.launches.append(None)
            case Linear():
                self._add_product(op, index)
            case RotateAndStore():
                runner.add_store(
                    self._cache, self._layers, self._values(op.source), self._turns, self.queries
                )
                self.launches.append(None)
            case Attend():
                output = self._made(op.target, index)
                runner.add_attend(
                    self._cache, self._layers, self.queries, self._records, self._arrivals, output
                )
                self.launches.append(output)
                self._layers += 1
            case KeepOutputs():
                sources = [self._values(name) for name in op.buffers]
                self._kept = op.buffers  # which get new memory, since rows cannot move in place all at once
                for name, source in zip(op.buffers, sources, strict=True):
                    runner.add_gather(True, source, widths[name], self._made(name, index))
                    self.launches.append(None)
            case _:
                assert_never(op)

    def _add_product(self, op: Linear, index: int) -> None:
        holdings, shape = self.holdings, self.holdings.shapes[op]
        operand, adapted = self._operand(op.source), op in self._adapted
        widest = max((holdings.shapes[each].outputs for each in self._adapted if adapted), default=0)
        self.runner.add_product(
            kept=bool(self._kept),
            weights=holdings.matrix(op),
            bits=shape.bits,
            outputs=shape.outputs,
            inputs=shape.inputs,
            operand=operand,
            squares=self._squares(op.source) if op.norm else None,
            norm_width=self._program.buffers[op.source],
            norm_epsilon=op.norm.epsilon if op.norm else 0,
            bias=holdings.vector(op.biases, shape.outputs, gated=op.gated) if op.biases else None,
            gated=op.gated,
            accumulate=op.accumulate,
            output=self._made(op.target, index, accumulates=op.accumulate),
            adapter_entry=index,
            lowered=holdings.buffer("lowered", self._rows, _cuda.MAX_RANK) if adapted else None,
            update=holdings.buffer("update", self._rows, widest) if adapted else None,
        )
        self.launches.append(None if self._kept else Product(op, operand))

    def _made(self, name: str, index: int, *, accumulates: bool = False) -> Output:
        needs, stride = needs_of(name, self._program.ops[index + 1 :]), self._stride(name)
        return Output(
            stride,
            self._values(name) if needs.values or accumulates else None,
            self._operand(name) if needs.operand else None,
            self._squares(name) if needs.norm else None,
            self.holdings.vector((needs.norm.weight,), stride) if needs.norm else None,
        )

    def _live_at(self, index: int) -> list[Tensor]:
        """What the ops from `index` on read of those before it."""
        outputs = [self._made(name, index - 1) for name in self._program.buffers]
        parts = [part for each in outputs for part in (each.values, each.operand, each.squares)]
        return [part for part in parts if part is not None]

    def _stride(self, name: str) -> int:
        return round_up(self._program.buffers[name], CHUNK)

    def _values(self, name: str) -> Tensor:
        return self.holdings.buffer((name, name in self._kept, "values"), self._rows, self._stride(name))

    def _operand(self, name: str) -> Tensor:
        # Attention does not write the padding, which products read.
        key = name, name in self._kept, "operand"
        return self.holdings.buffer(key, self._rows, self._stride(name), dtype=torch.bfloat16, zeroed=True)

    def _squares(self, name: str) -> Tensor:
        return self.holdings.buffer(
            (name, name in self._kept, "squares"), self._rows, self._stride(name) // PANEL
        )
