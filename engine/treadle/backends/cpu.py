"""Binds a Program to the native runner, which then does each step in one call."""

import functools
from collections.abc import Callable
from typing import assert_never

import numpy as np

from treadle import _cpu
from treadle.backends import host
from treadle.backends.batch import Floats, Span
from treadle.backends.centres import key_centres
from treadle.backends.packing import in_panel_order, pad_outputs
from treadle.backends.program import (
    ACTIVATIONS,
    ROUTES,
    Attend,
    Attention,
    Embed,
    Experts,
    KeepOutputs,
    LayerNorm,
    Linear,
    Norm,
    Normalise,
    Program,
    RotateAndStore,
    bias_of,
)
from treadle.backends.weights import PackedWeights
from treadle.checkpoint import Tensors
from treadle.checkpoint.adapter import Adapter
from treadle.errors import CheckpointError
from treadle.events import OnLoading
from treadle.options import CacheFormat, WeightFormat

# Bits for keys and for values. Keys matter more, so q6 is 8 and 4.
CACHE_BITS: dict[CacheFormat, tuple[int, int]] = {"f16": (16, 16), "q8": (8, 8), "q6": (8, 4), "q4": (4, 4)}


def cache_shape(attention: Attention, kv: CacheFormat) -> _cpu.CacheShape:
    return _cpu.CacheShape(
        attention.layers, attention.heads, attention.kv_heads, attention.head_width, *CACHE_BITS[kv]
    )


class CpuBackend:
    name = "cpu"

    @np.errstate(all="ignore")  # weights that are not finite get an error of their own
    def __init__(
        self,
        program: Program,
        tensors: Tensors,
        *,
        pages: int,
        threads: int,
        on_loading: OnLoading,
        weights: WeightFormat,
        kv: CacheFormat,
        instruction_set: str,
    ):
        attention = program.attention
        if attention.head_width > _cpu.MAX_HEAD_WIDTH:
            raise CheckpointError(f"heads of width {attention.head_width} exceed {_cpu.MAX_HEAD_WIDTH}")
        self.instruction_set = instruction_set
        processor = _cpu.Processor(instruction_set, threads)
        shape = cache_shape(attention, kv)
        packed = PackedWeights(program, tensors, weights)
        host.require_memory(weights=packed.nbytes, cache=pages * shape.page_bytes)
        cache = host.reserve_memory(pages * shape.page_bytes)
        self._pages = cache.reshape(pages, -1)
        self.runner = _cpu.Runner(processor, list(program.buffers.values()), shape, cache)

        panels = packed.load(processor, instruction_set, on_loading)
        buffer = list(program.buffers).index
        self._shapes = tensors.shapes
        self._linears: dict[int, tuple[Linear, Floats | None]] = {}  # with the norm's weight
        runner = self.runner

        @functools.cache
        def floats(name: str) -> Floats:
            return tensors.read(name).astype(np.float32)

        def norm(each: Norm) -> _cpu.Norm:
            bias = floats(name) if (name := bias_of(each)) else None
            return runner.norm(floats(each.weight), bias, each.epsilon, isinstance(each, LayerNorm))

        def linear(op: Linear) -> _cpu.Linear:
            placed = packed.placed[op]
            order = placed.format.permutation
            norm_weight = floats(op.norm.weight) if op.norm else None
            return runner.linear(
                buffer(op.source),
                buffer(op.target),
                placed.matrix,
                panels[placed.where],
                permutation=order,
                norm_weight=norm_weight if norm_weight is None or order is None else norm_weight[order],
                norm_epsilon=op.norm.epsilon if op.norm else 0,
                balance=panels[placed.balance].view(np.float32) if placed.balance else None,
                bias=_bias(op, tensors) if op.biases else None,
                gated=op.gated,
                accumulate=op.accumulate,
                activation=ACTIVATIONS.index(op.activation),
                limit=op.limit,
            )

        for index, op in enumerate(program.ops):
            match op:
                case Embed() if table_place := packed.tables.get(op):
                    rows, where = tensors.shapes[op.table][0], table_place.where
                    runner.add_packed_embed(
                        buffer(op.target), table_place.matrix, panels[where], rows, op.scale
                    )
                case Embed():
                    table = tensors.read(op.table)
                    runner.add_embed(buffer(op.target), table, op.scale, op.by_position, op.accumulate)
                case Linear():
                    self._linears[index] = op, floats(op.norm.weight) if op.norm else None
                    runner.add_linear(linear(op))
                case Normalise():
                    runner.add_normalise(buffer(op.source), buffer(op.target), norm(op.norm), op.accumulate)
                case Experts():
                    ups, downs = ([linear(expert[part]) for expert in op.experts] for part in (0, 1))
                    runner.add_experts(buffer(ROUTES), ups, downs, op.chosen, op.renormalises)
                case RotateAndStore():
                    rotation, norms = op.rotation, [norm(each) for each in op.head_norms]
                    centres = key_centres(program, index, tensors)
                    runner.add_rotate_and_store(
                        buffer(op.source), op.layer, rotation.frequencies, rotation.magnitude, norms, centres
                    )
                case Attend():
                    scoring = op.scoring
                    slopes = np.array(scoring.slopes, np.float32) if scoring.slopes else None
                    runner.add_attend(
                        buffer(op.source),
                        buffer(op.target),
                        op.layer,
                        scoring.scale,
                        scoring.window,
                        scoring.soft_cap,
                        slopes,
                    )
                case KeepOutputs():
                    runner.add_keep_outputs([buffer(name) for name in op.buffers])
                case _:
                    assert_never(op)

    def sample(self, spans: list[Span]) -> tuple[list[int], list[float]]:
        return self.runner.sample(spans)

    def logits(self, spans: list[Span]) -> Floats:
        return self.runner.logits(spans)

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target] = self._pages[source]

    def save_page(self, page: int) -> Callable[[], None]:
        return functools.partial(np.copyto, self._pages[page], self._pages[page].copy())

    def bind(self, adapter: Adapter) -> _cpu.Adapter:
        bound = self.runner.new_adapter()
        for index, (op, norm_weight) in self._linears.items():
            if not adapter.updates.keys().isdisjoint(op.weights):
                down, ups = adapter.joined(op.weights, self._shapes)
                up = pad_outputs(in_panel_order(ups, gated=op.gated), _cpu.PANEL_COLUMNS)
                self.runner.adapt(bound, index, down if norm_weight is None else down * norm_weight, up)
        return bound

    def gpus(self) -> tuple[()]:
        return ()


def _bias(op: Linear, tensors: Tensors) -> Floats:
    stacked = in_panel_order([tensors.read(name) for name in op.biases], gated=op.gated)
    return pad_outputs(stacked, _cpu.PANEL_COLUMNS).astype(np.float32)
