"""Weights in the form that the GPU's kernels take. See ext/cuda/kernels/weights.h."""

from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from treadle import _cpu
from treadle._cuda import CHUNK, PACKED_UNIT, PANEL
from treadle.backends.cuda.balancing import Balancing
from treadle.backends.packing import Format, Quantised, end_to_end, quantise, round_up
from treadle.backends.program import Experts, Linear, Op, Program
from treadle.backends.weights import carried_parts, choose_formats, not_finite
from treadle.checkpoint import Tensors
from treadle.options import WeightFormat

WEIGHTS_AT_ONCE = 1 << 22
LEAST_BFLOAT16 = 2.0**-133

# Products of one shape, whose matrices follow one another: a layer's experts, or one product alone.
Stack = tuple[Linear, ...]


class Shape(Struct, frozen=True):
    """A matrix padded to whole chunks both ways."""

    bits: int
    outputs: int
    inputs: int  # as stored, which may be more than the source has
    group: int = CHUNK
    carried: Format | None = None  # where the checkpoint's own codes are kept

    @classmethod
    def of_each(cls, program: Program, tensors: Tensors, weights: WeightFormat) -> "dict[Linear, Shape]":
        def shape(op: Linear, form: Format) -> Shape:
            outputs = round_up(program.buffers[op.target], CHUNK) * (1 + op.gated)
            inputs = round_up(program.buffers[op.source] + form.repeats, CHUNK)
            return cls(form.bits, outputs, inputs, min(form.group, CHUNK), form if form.carried else None)

        def shapes(expanded: set[Linear]) -> dict[Linear, Shape]:
            formats = choose_formats(program, tensors, weights, rounds_activations=False, expanded=expanded)
            return {op: shape(op, form) for op, form in formats.items()}

        # One launch runs all of a layer's experts, so they keep their codes only if those are alike.
        kept, stacks = shapes(set()), (stack for op in program.ops for stack in stacks_of(op))
        uneven = (each for each in stacks if len({replace(kept[op], carried=None) for op in each}) > 1)
        expanded = {op for stack in uneven for op in stack}
        return shapes(expanded) if expanded else kept

    @property
    def order(self) -> bytes:
        return self.carried.order if self.carried else b""

    @property
    def arranged_width(self) -> int:
        """Of the buffer for its operand in that order. In EXL2 no two matrices need have the same inputs."""
        return 1 << (self.inputs - 1).bit_length()

    @property
    def output_bytes(self) -> int:
        return self.inputs * self.bits // 8 + (self.inputs // self.group * 4 if self.bits < 16 else 0)

    @property
    def nbytes(self) -> int:
        return self.outputs * self.output_bytes


def stacks_of(op: Op) -> list[Stack]:
    if isinstance(op, Experts):
        return list(zip(*op.experts, strict=True))
    return [(op,)] if isinstance(op, Linear) else []


def stacked(parts: list[NDArray[Any]], *, gated: bool) -> NDArray[Any]:
    """Joins a product's outputs. Each gate is followed by the value that it gates."""
    if gated:
        return end_to_end([part[:, None] for part in parts], axis=1).reshape(-1, *parts[0].shape[1:])
    return end_to_end(parts)


def as_tensor(array: NDArray[Any]) -> Tensor:
    if array.dtype.name == "bfloat16":  # which numpy does not have itself
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def padded(tensor: Tensor, *shape: int) -> Tensor:
    sizes = reversed(list(zip(tensor.shape, shape, strict=True)))
    return functional.pad(tensor, [amount for size, wanted in sizes for amount in (0, wanted - size)])


def load_matrix(
    op: Linear,
    shape: Shape,
    tensors: Tensors,
    matrix: Tensor,
    processor: _cpu.Processor,
    balancing: Balancing,
) -> None:
    """Fills [outputs, bytes], which are bfloat16 weights, or else for each 64 rows their tiles."""
    plain, device = shape.bits == 16, matrix.device
    matrix.zero_()
    form = Format(bits=shape.bits, group=CHUNK, has_offsets=shape.bits == 4)
    stride = round_up(WEIGHTS_AT_ONCE // shape.inputs + 1, CHUNK)
    join = partial(stacked, gated=op.gated)
    if shape.carried:
        for first, quantised in carried_parts(op, tensors, shape.carried, join, stride):
            part = pack(quantised, device)
            matrix[first : first + len(part), : part.shape[1]] = part
        return
    weights = join([tensors.read(name) for name in op.weights])
    for first in range(0, len(weights), stride):
        some = weights[first : first + stride]
        if plain:
            part = as_tensor(some).to(device).bfloat16()
            finite, part = bool(part.isfinite().all()), part.contiguous().view(torch.uint8)
        else:
            quantised = quantise(
                processor, balancing.to_outputs(op, balancing.to_inputs(op, some), first), form
            )
            finite = bool(np.isfinite(quantised.scales).all())
            quantised.scales[len(some) :] = 0  # padding must give exactly nothing
            part = pack(quantised, device)
        if not finite:
            raise not_finite(op)
        matrix[first : first + len(part), : part.shape[1]] = part


def pack(weights: Quantised, device: torch.device) -> Tensor:
    """Takes groups of 16, 32 or 64 inputs, with no rotation."""
    bits, group, (outputs, inputs) = weights.format.bits, weights.format.group, weights.codes.shape
    tiles, chunks, panels = -(-outputs // CHUNK), -(-inputs // CHUNK), CHUNK // PANEL
    codes = torch.from_numpy(weights.codes).to(device)
    offsets = 0.0 if weights.offsets is None else torch.from_numpy(weights.offsets).to(device)
    if weights.offsets is not None:
        # Widened codes lie far from zero, where bfloat16 would round their shift by a fair part of a step.
        least = codes.view(outputs, -1, group).amin(dim=2)
        codes, offsets = codes - least.repeat_interleave(group, dim=1), offsets - least
    codes = padded(codes, tiles * CHUNK, chunks * CHUNK)
    # Tile, panel, line of the quad, quad; chunk, two digits of the step, its half, member, parity.
    codes = codes.view(tiles, panels, 2, 8, chunks, 2, 2, 2, 4, 2)
    if bits == 8:
        packed = codes.permute(0, 4, 1, 5, 3, 8, 6, 7, 9, 2)
    else:
        packed = (codes[:, :, 0] | codes[:, :, 1] << 4).permute(0, 3, 1, 2, 7, 4, 5, 8, 6)

    scales = torch.from_numpy(weights.scales).to(device).bfloat16().float() / PACKED_UNIT
    factors = torch.stack([scales, scales * -(offsets + 2 ** (bits - 1))], dim=-1).double()
    # Tile, panel, line of the quad, quad; chunk, group, scale or shift.
    factors = padded(factors, tiles * CHUNK, chunks * CHUNK // group, 2).view(
        tiles, panels, 2, 8, chunks, -1, 2
    )
    factors[..., 0] /= LEAST_BFLOAT16
    if bits == 4:  # the later lines of a panel have the high half of each byte
        factors[:, :, 1, ..., 0] /= 16
    factors = factors.bfloat16().permute(0, 4, 1, 3, 5, 2, 6).contiguous()
    parts = [part.reshape(tiles, chunks, panels, -1) for part in (packed, factors.view(torch.uint8))]
    return torch.cat(parts, dim=3).view(tiles * CHUNK, -1)
