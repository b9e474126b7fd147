"""GGUF's block types as codes. Each decoder takes a row of bytes for each block."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_SIZES
from numpy.typing import NDArray

from treadle.checkpoint.codes import Bytes, Codes, Floats, Layout
from treadle.checkpoint.formats.gguf.file import Place
from treadle.checkpoint.stored import Stored, quantised
from treadle.errors import CheckpointError

# Codes, scales, and the weight that a code of 0 stands for, unless the codes are centred.
Decoded = tuple[NDArray[Any], Floats, Floats | None]

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
BLOCKS_AT_ONCE = 1 << 12
LARGEST_OFFSET = 60000  # that a float16 holds


def _planes(octets: Bytes, bits: int, run: int) -> Bytes:
    """Each run of bytes gives its lowest bits first, then the next lowest, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    values = octets.reshape(len(octets), -1, 1, run) >> shifts & ((1 << bits) - 1)
    return values.reshape(len(octets), -1).astype(np.uint8, copy=False)


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _five_bits(tail: Bytes) -> NDArray[Any]:
    return _planes(tail[:, 4:], 4, 16) | _planes(tail[:, :4], 1, 1) << 4


def _q2_k(blocks: Bytes) -> Decoded:
    scales, mins = blocks[:, :16] & 15, blocks[:, :16] >> 4
    return _planes(blocks[:, 16:80], 2, 32), _half(blocks, 80) * scales, -_half(blocks, 82) * mins


def _q3_k(blocks: Bytes) -> Decoded:
    codes = _planes(blocks[:, 32:96], 2, 32) | _planes(blocks[:, :32], 1, 32) << 2
    scales = _planes(blocks[:, 96:104], 4, 8) | _planes(blocks[:, 104:108], 2, 4) << 4
    return codes, _half(blocks, 108) * (scales.astype(np.int8) - 32), None


def _six_bit_factors(blocks: Bytes) -> tuple[Floats, Floats]:
    first, second, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([first & 63, rest & 15 | first >> 6 << 4])
    mins = np.hstack([second & 63, rest >> 4 | second >> 6 << 4])
    return _half(blocks, 0) * scales, -_half(blocks, 2) * mins


def _q5_k(blocks: Bytes) -> Decoded:
    return _planes(blocks[:, 48:], 4, 32) | _planes(blocks[:, 16:48], 1, 32) << 4, *_six_bit_factors(blocks)


def _q6_k(blocks: Bytes) -> Decoded:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    return codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _layout(bits: int, group: int, has_offsets: bool = False) -> Layout:
    return Layout(bits=bits, group=group, has_offsets=has_offsets)


BLOCK_TYPES: dict[str, tuple[Layout, Callable[[Bytes], Decoded]]] = {
    "Q4_0": (_layout(4, 32), lambda b: (_planes(b[:, 2:], 4, 16), _half(b, 0), None)),
    "Q4_1": (_layout(4, 32, True), lambda b: (_planes(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))),
    "Q5_0": (_layout(5, 32), lambda b: (_five_bits(b[:, 2:]), _half(b, 0), None)),
    "Q5_1": (_layout(5, 32, True), lambda b: (_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))),
    "Q8_0": (_layout(8, 32), lambda b: (b[:, 2:] ^ 128, _half(b, 0), None)),
    "Q2_K": (_layout(2, 16, True), _q2_k),
    "Q3_K": (_layout(3, 16), _q3_k),
    "Q4_K": (_layout(4, 32, True), lambda b: (_planes(b[:, 16:], 4, 32), *_six_bit_factors(b))),
    "Q5_K": (_layout(5, 32, True), _q5_k),
    "Q6_K": (_layout(6, 16), _q6_k),
}


def stored(name: str, place: Place) -> Stored:
    kind = place.kind.name
    if kind in FLOAT_TYPES:
        return Stored(
            place.shape, kind, place.nbytes, lambda: place.read().view(FLOAT_TYPES[kind]).reshape(place.shape)
        )
    if kind not in BLOCK_TYPES or len(place.shape) != 2:
        what = f"{kind}, a codebook type" if kind.startswith(("IQ", "MXFP", "NVFP")) else kind
        raise CheckpointError(
            f"{place.path}: tensor {name} is {what}; "
            f"supported: {', '.join(FLOAT_TYPES)}, and for matrices {', '.join(BLOCK_TYPES)}"
        )
    return quantised(place.shape, place.nbytes, BLOCK_TYPES[kind][0], lambda: _read(place))


def _read(place: Place) -> Codes:
    (layout, decode), (weights, size) = BLOCK_TYPES[place.kind.name], GGML_QUANT_SIZES[place.kind]
    blocks = place.read().reshape(-1, size)
    wholes: list[NDArray[Any]] = [np.empty((len(blocks), weights), np.uint8)]
    wholes += list(np.empty((1 + layout.has_offsets, len(blocks), weights // layout.group), np.float32))
    for first in range(0, len(blocks), BLOCKS_AT_ONCE):
        some = slice(first, first + BLOCKS_AT_ONCE)
        with np.errstate(all="ignore"):  # scales that are not finite are reported when they are packed
            codes, scales, bases = decode(blocks[some])
            parts = (codes, scales) if bases is None else _with_offsets(layout, codes, scales, bases)
        for whole, part in zip(wholes, parts, strict=True):
            whole[some] = part
    return Codes(layout, *(whole.reshape(place.shape[0], -1) for whole in wholes))


def _with_offsets(layout: Layout, codes: Bytes, scales: Floats, bases: Floats) -> tuple[NDArray[Any], ...]:
    offsets = -bases / scales - layout.middle
    # Where the scale is nothing beside the base, every weight of the group is the base.
    flat = ~(np.abs(offsets) < LARGEST_OFFSET) & np.isfinite(scales)
    codes.reshape(*scales.shape, -1)[flat] = layout.middle + 1
    return codes, np.where(flat, bases, scales), np.where(flat, 0, offsets)
