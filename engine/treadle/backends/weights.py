"""A Program's matrices, packed one after another in the order of use."""

from collections.abc import Iterator, Set
from functools import partial
from operator import itemgetter

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from treadle import _cpu
from treadle._cpu import BLOCK_INPUTS, PANEL_COLUMNS
from treadle.backends import host
from treadle.backends.balance import expected_sizes, gated_feeders, weight_factors
from treadle.backends.packing import Format, Quantised, carry, in_panel_order, pack, quantise, round_up
from treadle.backends.program import LOGITS, Attend, Embed, Linear, Program
from treadle.backends.weight_cache import WeightCache
from treadle.checkpoint import Tensors
from treadle.checkpoint.codes import Codes, Join, Layout
from treadle.errors import CheckpointError
from treadle.events import Loading, OnLoading
from treadle.options import WeightFormat

# Few enough that the float32 copy stays in the processor's cache.
WEIGHTS_AT_ONCE = 1 << 19


class Placed(Struct, frozen=True):
    format: Format
    matrix: _cpu.Matrix
    outputs: int  # padded to whole panels
    where: slice
    balance: slice | None  # a float32 for each input, by which it is multiplied


def choose_formats(
    program: Program,
    tensors: Tensors,
    weights: WeightFormat,
    *,
    rounds_activations: bool = True,
    expanded: Set[Linear] = frozenset(),
) -> dict[Linear, Format]:
    """A checkpoint's own codes are kept, unless `weights` is narrower or the product is to be `expanded`."""
    # The head and the queries, keys and values are a small part of the weights but most of the error.
    sensitive = {LOGITS} | {op.source for op in program.ops if isinstance(op, Attend)}

    def choose(op: Linear) -> Format:
        inputs, is_sensitive = program.buffers[op.source], op.target in sensitive
        chosen = Format.choose("stored" if op.precise else weights, inputs, sensitive=is_sensitive)
        # In 16 bits the head would take much of each step.
        if op.target == LOGITS and tensors.is_quantised and not op.precise:
            chosen = Format(bits=8, group=BLOCK_INPUTS, rotated=True)
        if op not in expanded and (layout := _layout(op, tensors)):
            own = Format.carrying(layout, inputs, sensitive=is_sensitive and rounds_activations)
            if own and own.bits <= chosen.bits:
                return own
        return chosen

    return {op: choose(op) for op in program.linears}


def _layout(op: Linear, tensors: Tensors) -> Layout | None:
    return Layout.common([tensors.layout(name) for name in op.weights])


def carried_parts(
    op: Linear, tensors: Tensors, form: Format, join: Join, stride: int
) -> Iterator[tuple[int, Quantised]]:
    """The op's own codes, `stride` outputs at a time, each with the first of them."""
    layout = _layout(op, tensors)
    assert layout
    whole = Codes.joined([tensors.codes(name) for name in op.weights], layout, join)
    for first in range(0, len(whole.codes), stride):
        part = carry(whole.rows(itemgetter(slice(first, first + stride))), form)
        if not np.abs(part.scales).max() <= np.finfo(np.float16).max:
            raise not_finite(op)
        yield first, part


def not_finite(op: Linear) -> CheckpointError:
    return CheckpointError(f"{' or '.join(op.weights)} has values that are not finite")


class PackedWeights:
    def __init__(self, program: Program, tensors: Tensors, weights: WeightFormat):
        self._tensors = tensors
        self._weights = weights
        self.placed: dict[Linear, Placed] = {}
        self.nbytes = 0
        self._feeders = gated_feeders(program)
        experts = {linear for op in program.mixtures for linear in op.linears}
        for op, form in choose_formats(program, tensors, weights).items():
            # A batch gives each expert only a few rows, so its time goes on reading their weights.
            if form.bits == 16 and op in experts:
                form = structs.replace(form, bits=12)
            inputs, outputs = program.buffers[op.source], program.buffers[op.target]
            self._place(op, form, 2 * round_up(outputs, PANEL_COLUMNS // 2) if op.gated else outputs, inputs)
        # Quantised embeddings stay packed, and one that is also the head is held once.
        self.tables: dict[Embed, Placed] = {}
        for embed in program.ops:
            if isinstance(embed, Embed) and not (embed.by_position or embed.accumulate):
                self._place_table(embed)

    def _place(self, op: Linear, form: Format, outputs: int, inputs: int) -> Placed:
        matrix = form.matrix(outputs, inputs)
        where = slice(self.nbytes, self.nbytes + matrix.nbytes)
        self.nbytes, balance = where.stop, None
        if form.rotated and op in self._feeders:
            balance = slice(where.stop, where.stop + 4 * inputs)
            self.nbytes += 4 * round_up(inputs, BLOCK_INPUTS)  # which keeps the next matrix on a cache line
        self.placed[op] = Placed(form, matrix, round_up(outputs, PANEL_COLUMNS), where, balance)
        return self.placed[op]

    def _place_table(self, embed: Embed) -> None:
        layout, (rows, width) = self._tensors.layout(embed.table), self._tensors.shapes[embed.table]
        form = layout and Format.carrying(layout, width)
        head = next((each for op, each in self.placed.items() if op.weights == (embed.table,)), None)
        # Beside `q8` layers, rounding the embedding too would be a fair part of the error.
        may_round = self._weights == "q4" or self._tensors.is_quantised
        if head and may_round and head.format.bits < 16 and not head.format.order:
            self.tables[embed] = head
        elif form and not form.order:
            as_product = Linear(source=embed.target, target=embed.target, weights=(embed.table,))
            self.tables[embed] = self._place(as_product, form, rows, width)

    def load(
        self, processor: _cpu.Processor, instruction_set: str, on_loading: OnLoading
    ) -> NDArray[np.uint8]:
        if all(each.format.bits > 8 for each in self.placed.values()):  # as quick to pack as to read back
            return self._pack(processor, on_loading)
        cache = WeightCache(self._tensors, self._weights, instruction_set, self.nbytes)
        recipe = [(op, placed.format) for op, placed in self.placed.items()]
        if (packed := cache.read(recipe, self.nbytes)) is None:
            cache.write(recipe, packed := self._pack(processor, on_loading))
        else:
            on_loading(Loading("load", self.nbytes, self.nbytes))
        return packed

    def _pack(self, processor: _cpu.Processor, on_loading: OnLoading) -> NDArray[np.uint8]:
        packed = host.reserve_memory(self.nbytes)
        # The largest go first, while there is least else in memory.
        done = 0
        for op, placed in sorted(self.placed.items(), key=lambda item: -item[1].matrix.nbytes):
            first = 0
            for quantised in self._parts(op, processor, packed):
                pack(quantised, packed[placed.where], first)
                first += len(quantised.codes)
                done += len(quantised.codes) * placed.matrix.nbytes // placed.outputs
                on_loading(Loading("load", done, self.nbytes))
        return packed

    def _parts(self, op: Linear, processor: _cpu.Processor, packed: NDArray[np.uint8]) -> Iterator[Quantised]:
        """Also writes the op's balance."""
        form, balance = self.placed[op].format, self.placed[op].balance
        stride = round_up(WEIGHTS_AT_ONCE // self._tensors.shapes[op.weights[0]][1] + 1, PANEL_COLUMNS)
        join = partial(in_panel_order, gated=op.gated)
        if form.carried:
            yield from (part for _, part in carried_parts(op, self._tensors, form, join, stride))
            return
        sizes = balance and expected_sizes(self._feeders[op], self._tensors)
        weights, factors = join([self._tensors.read(name) for name in op.weights]), None
        if sizes is not None:
            factors = weight_factors(sizes, weights)
            packed[balance] = (1 / factors).view(np.uint8)
        for first in range(0, len(weights), stride):
            part = weights[first : first + stride]
            quantised = quantise(processor, part if factors is None else part * factors, form)
            if not np.isfinite(quantised.scales).all():
                raise not_finite(op)
            yield quantised
