"""Binds the ops that one GPU runs to its native runner."""

import os
from collections.abc import Set
from typing import assert_never

import torch
from msgspec import Struct
from torch import Tensor

from treadle import _cuda
from treadle._cuda import CHUNK
from treadle.backends.cuda.dataflow import needs_of
from treadle.backends.cuda.experts import Mixture
from treadle.backends.cuda.holdings import Holdings
from treadle.backends.packing import round_up
from treadle.backends.program import (
    ACTIVATIONS,
    LOGITS,
    ROUTES,
    Attend,
    Embed,
    Experts,
    KeepOutputs,
    LayerNorm,
    Linear,
    Norm,
    Normalise,
    Program,
    RotateAndStore,
    Rotation,
    bias_of,
)

# For each query head, how many sums over a split a step can keep apart. Products keep theirs in the same
# memory. Work that finds no room is not divided, which is slower and gives the same bits.
RECORDS = 4096


class Output(Struct, frozen=True):
    """As in ext/cuda/kernels.h."""

    stride: int
    values: Tensor | None
    operand: Tensor | None
    squares: Tensor | None
    gain: Tensor | None


class Norms(Struct, frozen=True):
    """One norm, or several of a kind whose weights follow one another."""

    width: int
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centred: bool


class Attended(Struct, frozen=True):
    output: Output
    scale: float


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
        attention, buffer = self.attention, holdings.buffer
        self.runner = _cuda.Runner(
            self.card.index,
            shape,
            rows=rows,
            pages=len(cache),
            vocabulary=program.buffers[LOGITS],
            records=RECORDS * attention.heads // attention.kv_heads,
            sums=buffer("records", RECORDS, attention.heads, shape.record_floats),
            arrivals=buffer("arrivals", RECORDS, attention.heads, dtype=torch.int32, zeroed=True),
            overlaps=os.environ.get("TREADLE_CUDA_OVERLAP") != "0",
        )
        # One entry for each of the runner's ops: what fast prefill needs to do it otherwise, if it can.
        self.launches: list[Product | Attended | None] = []

        self.queries = buffer("queries", rows, attention.heads, shape.padded_width, dtype=torch.bfloat16)
        stores = [op for op in program.ops[ops.start : ops.stop] if isinstance(op, RotateAndStore)]
        self._turns = {each: self._add_turns(each) for each in dict.fromkeys(op.rotation for op in stores)}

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
                table, output = (
                    self.holdings.table(op.table),
                    self._made(op.target, index, accumulates=op.accumulate),
                )
                runner.add_gather(
                    False, table, widths[op.target], output, op.scale, op.by_position, op.accumulate
                )
                self.launches.append(None)
            case Linear():
                self._add_product(op, index)
            case Normalise():
                norm, output = (
                    self._norms((op.norm,), widths[op.source]),
                    self._made(op.target, index, accumulates=op.accumulate),
                )
                runner.add_normalise(bool(self._kept), self._values(op.source), norm, op.accumulate, output)
                self.launches.append(None)
            case Experts():
                mixture, output = (
                    Mixture.of(op, self.holdings, self._rows),
                    self._made(op.target, index, accumulates=True),
                )
                runner.add_experts(
                    bool(self._kept), mixture, self._values(ROUTES), self._operand(op.source), output
                )
                self.launches.append(None)
            case RotateAndStore():
                self._add_store(op, index)
            case Attend():
                self._add_attend(op, index)
            case KeepOutputs():
                sources = [self._values(name) for name in op.buffers]
                self._kept = op.buffers  # which get new memory, since rows cannot move in place all at once
                for name, source in zip(op.buffers, sources, strict=True):
                    runner.add_gather(True, source, widths[name], self._made(name, index), 1, False, False)
                    self.launches.append(None)
            case _:
                assert_never(op)

    def _add_turns(self, rotation: Rotation) -> Tensor:
        pairs = len(rotation.frequencies)
        turns = self.holdings.buffer(rotation, self._rows, max(pairs, 1), 2)
        if pairs:
            self.runner.add_turns(self._floats(rotation.frequencies), pairs, rotation.magnitude, turns)
            self.launches.append(None)
        return turns

    def _add_store(self, op: RotateAndStore, index: int) -> None:
        self.runner.add_store(
            self._cache,
            self._layers,
            self._values(op.source),
            self._turns[op.rotation],
            len(op.rotation.frequencies),
            self._norms(op.head_norms, self.attention.head_width) if op.head_norms else None,
            self.holdings.centres(self._program, index),
            self.queries,
        )
        self.launches.append(None)

    def _add_attend(self, op: Attend, index: int) -> None:
        output, scoring = self._made(op.target, index), op.scoring
        self.runner.add_attend(
            self._cache,
            self._layers,
            self.queries,
            output,
            scoring.scale,
            scoring.window,
            scoring.soft_cap,
            self._floats(scoring.slopes) if scoring.slopes else None,
        )
        self.launches.append(Attended(output, scoring.scale))
        self._layers += 1

    def _floats(self, values: tuple[float, ...]) -> Tensor:
        return self.card.upload(torch.tensor(values, dtype=torch.float32))

    def _norms(self, norms: tuple[Norm, ...], width: int) -> Norms:
        weights, biases = tuple(norm.weight for norm in norms), tuple(filter(None, map(bias_of, norms)))
        return Norms(
            width,
            self.holdings.vector(weights, width * len(norms)),
            self.holdings.vector(biases, width * len(norms)) if biases else None,
            norms[0].epsilon,
            isinstance(norms[0], LayerNorm),
        )

    def _add_product(self, op: Linear, index: int) -> None:
        holdings, shape = self.holdings, self.holdings.shapes[op]
        operand, adapted = self._operand(op.source), op in self._adapted
        widest = max((holdings.shapes[each].outputs for each in self._adapted if adapted), default=0)
        self.runner.add_product(
            kept=bool(self._kept),
            weights=holdings.weights((op,), self._rows),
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
            activation=ACTIVATIONS.index(op.activation),
            limit=op.limit,
        )
        self.launches.append(None if self._kept or shape.order else Product(op, operand))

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
            (name, name in self._kept, "squares"), self._rows, self._stride(name) // CHUNK
        )
