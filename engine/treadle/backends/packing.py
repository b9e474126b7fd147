"""The one form in which the kernels take weights, whatever they were quantised by. See ext/cpu/kernels.h."""

import math
from typing import Any, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from treadle import _cpu
from treadle._cpu import BLOCK_INPUTS, PANEL_COLUMNS
from treadle.backends.batch import Floats
from treadle.checkpoint.codes import Codes, Layout, as_order, as_permutation
from treadle.options import WeightFormat

# The end of a group costs arithmetic, but the longer it is, the coarser its codes are.
LONGEST_GROUP = 256
SHORTEST_GROUP = 16
# Activations are scaled in the same groups, and beside a checkpoint's codes no rotation tames their outliers.
LONGEST_CARRIED_GROUP = 64
MOST_REPEATED = 0.75  # beyond this share of the inputs, 8-bit codes for all are as small


class Format(Struct, frozen=True, kw_only=True):
    bits: int  # 12 is for the CPU alone, and its codes can only come from `quantise`
    group: int  # inputs that share a scale: a multiple of 64, or 16 or 32 narrow codes that are not rotated
    has_offsets: bool = False
    rotated: bool = False  # by a Hadamard transform of each 64 inputs, which activations then go through too
    order: bytes = b""  # as in a Layout, and before any rotation
    carried: bool = False  # it holds a checkpoint's own codes
    # So many of the first stored inputs have wider codes, whose high halves follow the last input.
    repeats: int = 0

    @property
    def permutation(self) -> NDArray[np.int32] | None:
        return as_permutation(self.order)

    @classmethod
    def choose(cls, weights: WeightFormat, inputs: int, *, sensitive: bool) -> Self:
        padded = round_up(inputs, BLOCK_INPUTS)
        groups = range(BLOCK_INPUTS, LONGEST_GROUP + 1, BLOCK_INPUTS)
        longest = max(group for group in groups if padded % group == 0)
        if weights == "stored":
            return cls(bits=16, group=longest)
        if weights == "q8" or sensitive:
            return cls(bits=8, group=longest, rotated=True)
        return cls(bits=4, group=longest, has_offsets=True, rotated=True)

    @classmethod
    def carrying(cls, layout: Layout, inputs: int, *, sensitive: bool = False) -> Self | None:
        """The smallest that holds these codes exactly, if the kernels run one."""
        group = math.gcd(layout.group, LONGEST_CARRIED_GROUP // 2 if sensitive else LONGEST_CARRIED_GROUP)
        if group < SHORTEST_GROUP:
            return None
        order, wide = layout.order, layout.narrow_from or inputs
        repeats = wide if layout.bits > 4 and wide <= inputs * MOST_REPEATED else 0
        if repeats:
            once = np.arange(inputs) if layout.permutation is None else layout.permutation
            order = as_order(np.concatenate([once, once[:repeats]]))
        return cls(
            bits=4 if layout.bits <= 4 or repeats else 8,
            group=math.gcd(group, inputs) if repeats else group,
            has_offsets=layout.has_offsets or (layout.bits == 8 and repeats > 0),
            order=order,
            carried=True,
            repeats=repeats,
        )

    def matrix(self, outputs: int, inputs: int) -> _cpu.Matrix:
        order = self.permutation
        if order is not None and not np.array_equal(
            np.sort(order[: -self.repeats or None]), np.arange(inputs)
        ):
            raise ValueError(f"a permutation must name each of the {inputs} inputs once")
        padded = round_up(inputs + self.repeats, self.group)
        return _cpu.Matrix(outputs, padded, self.bits, self.group, self.has_offsets, self.rotated)


class Quantised(Struct, frozen=True):
    """weight = scale * (code - middle - offset), for whole panels of outputs and whole groups of inputs.

    Inputs are in the order of the format's permutation.
    """

    format: Format
    codes: NDArray[Any]  # [outputs, inputs]: int16 with a middle of 0, or uint8 with one of 2 ** (bits - 1)
    scales: Floats  # [outputs, groups]
    offsets: Floats | None


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def quantise(processor: _cpu.Processor, weights: NDArray[Any], form: Format) -> Quantised:
    outputs, inputs = weights.shape
    padded = np.zeros((round_up(outputs, PANEL_COLUMNS), round_up(inputs, form.group)), np.float32)
    padded[:outputs, :inputs] = weights if form.permutation is None else weights[:, form.permutation]
    return Quantised(form, *processor.quantise(padded, form.bits, form.group, form.has_offsets, form.rotated))


def carry(weights: Codes, form: Format) -> Quantised:
    """The same weights, in a format that `Format.carrying` gave."""
    bits = 8 if form.repeats else form.bits
    weights = weights.recast(Layout(bits=bits, group=form.group, has_offsets=form.has_offsets))
    if form.repeats:
        weights = _in_nibbles(weights, form.repeats)
    codes = np.pad(weights.codes, ((0, 0), (0, -weights.codes.shape[1] % form.group)))
    offsets = None if weights.offsets is None else pad_outputs(weights.offsets, PANEL_COLUMNS)
    codes, scales = (
        np.ascontiguousarray(pad_outputs(part, PANEL_COLUMNS)) for part in (codes, weights.scales)
    )
    return Quantised(form, codes, scales, offsets)


def _in_nibbles(weights: Codes, wide: int) -> Codes:
    """A level is low + 16 * high. High halves follow the last input, for the `wide` inputs that have one."""
    groups = wide // weights.layout.group
    lifted, offsets = weights.codes + np.uint8(8), weights.offsets
    if offsets is not None:  # only so can the highest of 8-bit levels be held
        lifted[:, :wide] -= 8
        offsets = np.hstack([offsets[:, :groups] - 8, offsets[:, groups:], 0 * offsets[:, :groups]])
    codes = np.hstack([lifted & 15, lifted[:, :wide] >> 4])
    return Codes(weights.layout, codes, np.hstack([weights.scales, 16 * weights.scales[:, :groups]]), offsets)


def pack(weights: Quantised, matrix: NDArray[np.uint8], first: int = 0) -> None:
    """Writes a matrix's outputs from `first` on."""
    (_pack_planes if weights.format.bits == 12 else _pack_panels)(weights, matrix, first)


def _pack_panels(weights: Quantised, matrix: NDArray[np.uint8], first: int) -> None:
    form, (outputs, groups) = weights.format, weights.scales.shape
    count = outputs // PANEL_COLUMNS
    words: NDArray[Any] = weights.codes.view(np.uint32).reshape(count, PANEL_COLUMNS, groups, -1)
    if form.bits == 4:
        words = words[:, : PANEL_COLUMNS // 2] | words[:, PANEL_COLUMNS // 2 :] << 4
    _, columns, _, steps = words.shape

    size = _cpu.Matrix(outputs, groups * form.group, form.bits, form.group, form.has_offsets, False).nbytes
    target = matrix[first * size // outputs :][:size].reshape(count, groups, -1, copy=False).view(np.uint32)
    codes = target[:, :, : steps * columns].reshape(count, groups, steps, columns, copy=False)
    codes[...] = words.transpose(0, 2, 3, 1)
    factors = target[:, :, steps * columns :].view(np.float32 if form.bits == 16 else np.float16)
    parts = [weights.scales] if weights.offsets is None else [weights.scales, weights.offsets]
    by_panel = np.concatenate([part.reshape(count, PANEL_COLUMNS, groups) for part in parts], axis=1)
    factors[...] = by_panel.transpose(0, 2, 1)


def _pack_planes(weights: Quantised, matrix: NDArray[np.uint8], first: int) -> None:
    half, (outputs, groups) = PANEL_COLUMNS // 2, weights.scales.shape
    blocks, steps = weights.codes.shape[1] // BLOCK_INPUTS, BLOCK_INPUTS // 8
    halves, target = slice(first // half, (first + outputs) // half), matrix.view(np.uint32)
    planes, scales = np.split(target, [len(target) // (3 * blocks * steps + groups) * 3 * blocks * steps])
    quarters = weights.codes.view(np.uint32).reshape(-1, half, blocks, 4, steps).transpose(3, 0, 2, 4, 1)
    planes.reshape(3, -1, blocks, steps, half)[:, halves] = quarters[:3]
    scales.view(np.float32).reshape(-1, groups, half)[halves] = weights.scales.reshape(-1, half, groups).mT


def in_panel_order(parts: list[NDArray[Any]], *, gated: bool) -> NDArray[Any]:
    """Stacks outputs. A gated panel holds half a panel of gates, then the values that they gate."""
    if not gated:
        return end_to_end(parts)
    half = PANEL_COLUMNS // 2
    halves = [pad_outputs(part, half).reshape(-1, half, *part.shape[1:]) for part in parts]
    return end_to_end(halves, axis=1).reshape(-1, *parts[0].shape[1:])


def end_to_end(parts: list[NDArray[Any]], axis: int = 0) -> NDArray[Any]:
    mixed = len({part.dtype for part in parts}) > 1  # numpy has no common type for float16 and bfloat16
    return np.concatenate(parts, axis, dtype=np.float32 if mixed else None) if len(parts) > 1 else parts[0]


def pad_outputs(part: NDArray[Any], multiple: int) -> NDArray[Any]:
    missing = np.zeros((-len(part) % multiple, *part.shape[1:]), part.dtype)
    return np.concatenate([part, missing]) if len(missing) else part
