"""Weights in the form that the GPU's kernels take. See ext/cuda/kernels/weights.h."""

from functools import partial
from typing import Any, Self

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from treadle import _cpu
from treadle._cuda import CHUNK, PACKED_UNIT, PANEL
from treadle.backends.cuda.balancing import Balancing
from treadle.backends.cuda.card import Card
from treadle.backends.packing import Format, Quantised, end_to_end, quantise, round_up
from treadle.backends.program import Linear, Program
from treadle.backends.weights import carried_parts, choose_formats, not_finite
from treadle.checkpoint import Tensors
from treadle.options import WeightFormat

WEIGHTS_AT_ONCE = 1 << 22
LEAST_BFLOAT16 = 2.0**-133


class Shape(Struct, frozen=True):
    """A matrix padded to whole chunks both ways."""

    bits: int
    outputs: int
    inputs: int
    carried: Format | None = None  # where the checkpoint's own codes are kept

    @classmethod
    def of_each(cls, program: Program, tensors: Tensors, weights: WeightFormat) -> dict[Linear, Self]:
        widths = {name: round_up(width, CHUNK) for name, width in program.buffers.items()}
        return {
            op: cls(
                form.bits,
                widths[op.target] * (1 + op.gated),
                widths[op.source],
                form if form.carried else None,
            )
            for op, form in choose_formats(program, tensors, weights, _runs).items()
        }

    @property
    def output_bytes(self) -> int:
        return self.inputs * self.bits // 8 + (self.inputs // CHUNK * 4 if self.bits < 16 else 0)

    @property
    def nbytes(self) -> int:
        return self.outputs * self.output_bytes


def _runs(form: Format) -> bool:
    return form.group % CHUNK == 0 and form.permutation is None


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
    op: Linear, shape: Shape, tensors: Tensors, card: Card, processor: _cpu.Processor, balancing: Balancing
) -> Tensor:
    """[outputs, inputs] of bfloat16, or else [outputs, bytes], where each 64 rows hold their tiles."""
    plain = shape.bits == 16
    width, dtype = (shape.inputs, torch.bfloat16) if plain else (shape.output_bytes, torch.uint8)
    matrix = card.empty((shape.outputs, width), dtype).zero_()
    form = Format(bits=shape.bits, group=CHUNK, has_offsets=shape.bits == 4)
    stride = round_up(WEIGHTS_AT_ONCE // shape.inputs + 1, CHUNK)
    join = partial(stacked, gated=op.gated)
    if shape.carried:
        for first, quantised in carried_parts(op, tensors, shape.carried, join, stride):
            part = pack(quantised, card.device)
            matrix[first : first + len(part), : part.shape[1]] = part
        return matrix
    weights = join([tensors.read(name) for name in op.weights])
    for first in range(0, len(weights), stride):
        some = weights[first : first + stride]
        if plain:
            part = as_tensor(some).to(card.device).bfloat16()
            finite = bool(part.isfinite().all())
        else:
            quantised = quantise(
                processor, balancing.to_outputs(op, balancing.to_inputs(op, some), first), form
            )
            finite = bool(np.isfinite(quantised.scales).all())
            quantised.scales[len(some) :] = 0  # padding must give exactly nothing
            part = pack(quantised, card.device)
        if not finite:
            raise not_finite(op)
        matrix[first : first + len(part), : part.shape[1]] = part
    return matrix


def pack(weights: Quantised, device: torch.device) -> Tensor:
    """Takes any group of whole chunks, with no rotation."""
    bits, (outputs, inputs) = weights.format.bits, weights.codes.shape
    tiles, chunks, panels = -(-outputs // CHUNK), inputs // CHUNK, CHUNK // PANEL
    codes = padded(torch.from_numpy(weights.codes).to(device), tiles * CHUNK, inputs)
    # Tile, panel, line of the quad, quad; chunk, two digits of the step, its half, member, parity.
    codes = codes.view(tiles, panels, 2, 8, chunks, 2, 2, 2, 4, 2)
    if bits == 8:
        packed = codes.permute(0, 4, 1, 5, 3, 8, 6, 7, 9, 2)
    else:
        packed = (codes[:, :, 0] | codes[:, :, 1] << 4).permute(0, 3, 1, 2, 7, 4, 5, 8, 6)

    scales = torch.from_numpy(weights.scales).to(device).bfloat16().float() / PACKED_UNIT
    offsets = 0.0 if weights.offsets is None else torch.from_numpy(weights.offsets).to(device)
    factors = torch.stack([scales, scales * -(offsets + 2 ** (bits - 1))], dim=-1).double()
    factors = padded(
        factors.repeat_interleave(weights.format.group // CHUNK, dim=1), tiles * CHUNK, chunks, 2
    )
    factors[..., 0] /= LEAST_BFLOAT16
    if bits == 4:  # the later lines of a panel have the high half of each byte
        factors.view(-1, 2, 8, chunks, 2)[:, 1, ..., 0] /= 16
    factors = factors.bfloat16().view(tiles, panels, 2, 8, chunks, 2).permute(0, 4, 1, 3, 2, 5).contiguous()
    parts = [part.reshape(tiles, chunks, panels, -1) for part in (packed, factors.view(torch.uint8))]
    return torch.cat(parts, dim=3).view(tiles * CHUNK, -1)
