"""Weights in the form that the GPU's kernels take. See ext/cuda/kernels/tile.h."""

from functools import partial
from typing import Any, Self

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from treadle import _cpu
from treadle._cuda import CHUNK, PANEL
from treadle.backends.cuda.card import Card
from treadle.backends.packing import Format, Quantised, end_to_end, quantise, round_up
from treadle.backends.program import Linear, Program
from treadle.backends.weights import carried_parts, choose_formats, not_finite
from treadle.checkpoint import Tensors
from treadle.options import WeightFormat

WEIGHTS_AT_ONCE = 1 << 22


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


def load_matrix(op: Linear, shape: Shape, tensors: Tensors, card: Card, processor: _cpu.Processor) -> Tensor:
    """[outputs, inputs] of bfloat16, or else [outputs, bytes], where a panel's rows hold its tiles."""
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
            quantised = quantise(processor, some, form)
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
    panels, chunks = outputs // PANEL, inputs // CHUNK
    codes = torch.from_numpy(weights.codes).to(device)
    # Panel, quad, line of the quad; chunk, half, member, then an octet's bytes and their parity.
    if bits == 8:
        octets = (codes ^ 0x80).view(panels, 8, 2, chunks, 2, 4, 2, 2, 2)
        tiles = octets.permute(0, 3, 2, 1, 5, 4, 6, 8, 7)
    else:
        nibbles = codes.view(panels, 8, 2, chunks, 2, 4, 2, 2, 2)
        tiles = (nibbles[..., 0, :] | nibbles[..., 1, :] << 4).permute(0, 3, 1, 5, 2, 4, 7, 6)

    scales = torch.from_numpy(weights.scales).to(device).bfloat16()
    offsets = 0.0 if weights.offsets is None else torch.from_numpy(weights.offsets).to(device)
    factors = torch.stack([scales, (scales.float() * -offsets).bfloat16()], dim=-1)
    factors = factors.repeat_interleave(weights.format.group // CHUNK, dim=1)
    factors = factors.view(panels, PANEL, chunks, 2).transpose(1, 2).contiguous().view(torch.uint8)
    return torch.cat([part.reshape(panels, chunks, -1) for part in (tiles, factors)], dim=2).view(outputs, -1)
