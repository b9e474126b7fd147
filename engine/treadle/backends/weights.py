"""A Program's matrices, packed one after another in the order of use, and kept on disk when quantised."""

import contextlib
import mmap
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import platformdirs
import xxhash
from msgspec import Struct, structs
from numpy.typing import NDArray

from treadle import _cpu
from treadle._cpu import BLOCK_INPUTS, PANEL_COLUMNS
from treadle.backends import host
from treadle.backends.balance import expected_sizes, gated_feeders, weight_factors
from treadle.backends.packing import Format, Quantised, carry, in_panel_order, pack, quantise, round_up
from treadle.backends.program import LOGITS, Attend, Embed, Experts, Linear, Program
from treadle.checkpoint import Tensors
from treadle.checkpoint.codes import Codes, Join, Layout
from treadle.errors import CheckpointError
from treadle.events import Loading, OnLoading
from treadle.options import WeightFormat

# Raise this whenever the same checkpoint and formats would give other bytes.
LAYOUT_VERSION = 3
# Few enough that the float32 copy stays in the processor's cache.
WEIGHTS_AT_ONCE = 1 << 19
FOLDER_LIMIT_BYTES = 20 * 10**9
# Only these are pruned, since TREADLE_CACHE may name a folder that holds other things.
SAVED_NAME, DRAFT_PREFIX = re.compile(r"[0-9a-f]{32}-\w+-[0-9a-f]{16}"), ".treadle-draft-"
# A draft this old was left by a process that was killed while it saved.
ABANDONED_AFTER_S = 3600


class Placed(Struct, frozen=True):
    format: Format
    matrix: _cpu.Matrix
    outputs: int  # padded to whole panels
    where: slice
    balance: slice | None  # a float32 for each input, by which it is multiplied


def choose_formats(
    program: Program, tensors: Tensors, weights: WeightFormat, runs: Callable[[Format], bool] = lambda _: True
) -> dict[Linear, Format]:
    """A checkpoint's own codes are kept where the executor `runs` them, unless `weights` is narrower."""
    # The head and the queries, keys and values are a small part of the weights but most of the error.
    sensitive = {LOGITS} | {op.source for op in program.ops if isinstance(op, Attend)}

    def choose(op: Linear) -> Format:
        inputs, is_sensitive = program.buffers[op.source], op.target in sensitive
        chosen = Format.choose("stored" if op.precise else weights, inputs, sensitive=is_sensitive)
        # In 16 bits the head would take much of each step.
        if op.target == LOGITS and tensors.is_quantised and not op.precise:
            chosen = Format(bits=8, group=BLOCK_INPUTS, rotated=True)
        if layout := _layout(op, tensors):
            for own in (
                Format.carrying(layout, inputs, sensitive=is_sensitive),
                Format.carrying(layout, inputs),
            ):
                if own and own.bits <= chosen.bits and runs(own):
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
        experts = {linear for op in program.ops if isinstance(op, Experts) for linear in op.linears}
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
        if head and may_round and head.format.bits < 16 and head.format.permutation is None:
            self.tables[embed] = head
        elif form and form.permutation is None:
            as_product = Linear(source=embed.target, target=embed.target, weights=(embed.table,))
            self.tables[embed] = self._place(as_product, form, rows, width)

    def load(
        self, processor: _cpu.Processor, instruction_set: str, on_loading: OnLoading
    ) -> NDArray[np.uint8]:
        if all(each.format.bits > 8 for each in self.placed.values()):  # as quick to pack as to read back
            return self._pack(processor, on_loading)
        path = self._cache_path(instruction_set)
        if (saved := _open_saved(path, self.nbytes)) is not None:
            with contextlib.suppress(OSError):
                os.utime(path)  # so that it is the last to be pruned
            on_loading(Loading("load", self.nbytes, self.nbytes))
            return saved
        packed = self._pack(processor, on_loading)
        with contextlib.suppress(OSError):  # a full or read-only disk only makes the next start slower
            _save(packed, path)
        return packed

    def _cache_path(self, instruction_set: str) -> Path:
        # Instruction sets round differently while fitting scales, and replay depends on every bit.
        recipe = LAYOUT_VERSION, instruction_set, [(op, placed.format) for op, placed in self.placed.items()]
        name = (
            f"{self._tensors.content_hash}-{self._weights}-{xxhash.xxh3_64_hexdigest(repr(recipe).encode())}"
        )
        return cache_folder() / name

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


def cache_folder() -> Path:
    return Path(os.environ.get("TREADLE_CACHE") or platformdirs.user_cache_dir("treadle")) / "weights"


def _open_saved(path: Path, size: int) -> NDArray[np.uint8] | None:
    """None if the file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        content = host.as_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if xxhash.xxh3_128_digest(content[:size].data) == content[size:].tobytes():
            return content[:size]
    return None


def _save(packed: NDArray[np.uint8], path: Path) -> None:
    """Replaces the file in one move, since another process may have it mapped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _prune(path.parent, FOLDER_LIMIT_BYTES - packed.nbytes)
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with draft.open("wb") as file:
            file.write(packed.data)
            file.write(xxhash.xxh3_128_digest(packed.data))
        draft.replace(path)


def _prune(folder: Path, room: int) -> None:
    """Keeps the files that were used last. A process that has one of the others mapped is not disturbed."""
    entries = [(path, path.lstat()) for path in folder.iterdir()]
    for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime_ns):
        if path.name.startswith(DRAFT_PREFIX) and time.time() - status.st_mtime > ABANDONED_AFTER_S:
            shutil.rmtree(path, ignore_errors=True)
        elif SAVED_NAME.fullmatch(path.name) and (room := room - status.st_size) < 0:
            path.unlink(missing_ok=True)
