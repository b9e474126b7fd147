"""Binds a Program to the native runner, which then does each step in one call."""

from collections.abc import Callable
from functools import partial
from typing import assert_never

import numpy as np

from treadle import _cpu
from treadle.backends import host
from treadle.backends.batch import Floats, Span
from treadle.backends.packing import in_panel_order, pad_outputs
from treadle.backends.program import Attend, Attention, Embed, KeepOutputs, Linear, Program, RotateAndStore
from treadle.backends.weights import PackedWeights
from treadle.checkpoint import Tensors
from treadle.checkpoint.adapter import Adapter, LowRank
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
        self.runner = _cpu.Runner(
            processor, list(program.buffers.values()), shape, attention.frequencies, cache
        )

        panels = packed.load(processor, instruction_set, on_loading)
        buffer = list(program.buffers).index
        self._shapes = tensors.shapes
        self._linears: dict[int, tuple[Linear, Floats | None]] = {}  # with the norm's weight
        for index, op in enumerate(program.ops):
            match op:
                case Embed():
                    self.runner.add_embed(buffer(op.target), tensors.read(op.table))
                case Linear():
                    norm_weight = tensors.read(op.norm.weight).astype(np.float32) if op.norm else None
                    self._linears[index] = op, norm_weight
                    order = packed.placed[op].format.permutation
                    self.runner.add_linear(
                        buffer(op.source),
                        buffer(op.target),
                        packed.placed[op].matrix,
                        panels[packed.placed[op].where],
                        permutation=None if order is None else np.array(order, np.int32),
                        norm_weight=norm_weight,
                        norm_epsilon=op.norm.epsilon if op.norm else 0,
                        bias=_bias(op, tensors) if op.biases else None,
                        gated=op.gated,
                        accumulate=op.accumulate,
                    )
                case RotateAndStore():
                    self.runner.add_rotate_and_store(buffer(op.source), op.layer)
                case Attend():
                    self.runner.add_attend(buffer(op.source), buffer(op.target), op.layer)
                case KeepOutputs():
                    self.runner.add_keep_outputs([buffer(name) for name in op.buffers])
                case _:
                    assert_never(op)

    def sample(self, spans: list[Span]) -> tuple[list[int], list[float]]:
        return self.runner.sample(spans)

    def logits(self, spans: list[Span]) -> Floats:
        return self.runner.logits(spans)

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target] = self._pages[source]

    def save_page(self, page: int) -> Callable[[], None]:
        return partial(np.copyto, self._pages[page], self._pages[page].copy())

    def bind(self, adapter: Adapter) -> _cpu.Adapter:
        bound = self.runner.new_adapter()
        for index, (op, norm_weight) in self._linears.items():
            if not adapter.updates.keys().isdisjoint(op.weights):
                term = _stacked(op, adapter, self._shapes)
                down = term.down if norm_weight is None else term.down * norm_weight
                self.runner.adapt(bound, index, down, term.up)
        return bound

    def gpus(self) -> tuple[()]:
        return ()


def _stacked(op: Linear, adapter: Adapter, shapes: dict[str, tuple[int, ...]]) -> LowRank:
    """One term for all of an op's weights, in panel order. Each weight has ranks of its own."""
    updates = adapter.updates
    down = np.concatenate([updates[name].down for name in op.weights if name in updates])
    ups, first = [np.zeros((shapes[name][0], len(down)), np.float32) for name in op.weights], 0
    for name, up in zip(op.weights, ups, strict=True):
        if name in updates:
            end = first + len(updates[name].down)
            up[:, first:end], first = updates[name].up, end
    return LowRank(down, pad_outputs(in_panel_order(ups, gated=op.gated), _cpu.PANEL_COLUMNS))


def _bias(op: Linear, tensors: Tensors) -> Floats:
    stacked = in_panel_order([tensors.read(name) for name in op.biases], gated=op.gated)
    return pad_outputs(stacked, _cpu.PANEL_COLUMNS).astype(np.float32)
