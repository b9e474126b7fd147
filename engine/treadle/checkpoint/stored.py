"""One tensor of a checkpoint, not yet read, and the ways in which formats rearrange them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from treadle.checkpoint.codes import Codes, Layout

Index = tuple[int | slice, ...]


class Coded(Struct, frozen=True):
    layout: Layout
    read: Callable[[], Codes]  # always [outputs, inputs]
    transposed: bool = False  # the tensor itself is [inputs, outputs]


class Stored(Struct, frozen=True):
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    nbytes: int
    read: Callable[[], NDArray[Any]]  # a new array
    coded: Coded | None = None
    read_part: Callable[[Index], NDArray[Any]] | None = None  # without reading the rest


def quantised(shape: tuple[int, ...], nbytes: int, layout: Layout, read: Callable[[], Codes]) -> Stored:
    return Stored(shape, "F32", nbytes, lambda: read().dequantised(), Coded(layout, read))


def transposed(tensor: Stored) -> Stored:
    return replace(
        tensor,
        shape=tensor.shape[::-1],
        read=lambda: np.ascontiguousarray(tensor.read().T),
        coded=tensor.coded and replace(tensor.coded, transposed=True),
    )


def selected(tensor: Stored, rows: NDArray[Any]) -> Stored:
    coded = tensor.coded
    return Stored(
        (len(rows), *tensor.shape[1:]),
        tensor.dtype,
        tensor.nbytes * len(rows) // tensor.shape[0],
        lambda: tensor.read()[rows],
        coded and Coded(coded.layout, lambda: coded.read().rows(lambda array: array[rows])),
    )


def stacked(parts: Sequence[Stored]) -> Stored:
    """Along their outputs. They have the same inputs."""
    layout = Layout.common([part.coded.layout if part.coded else None for part in parts])

    def read_codes() -> Codes:
        assert layout
        return Codes.joined([part.coded.read() for part in parts if part.coded], layout, np.concatenate)

    return Stored(
        (sum(part.shape[0] for part in parts), *parts[0].shape[1:]),
        "F32",
        sum(part.nbytes for part in parts),
        lambda: np.concatenate([part.read().astype(np.float32, copy=False) for part in parts]),
        Coded(layout, read_codes) if layout else None,
    )


def fuse(tensors: dict[str, Stored], fused: str, pieces: Sequence[str]) -> None:
    """Joins projections that a format stores apart, in every module that has them all."""
    for first in [name for name in tensors if f".{pieces[0]}." in name]:
        names = [first.replace(pieces[0], piece) for piece in pieces]
        if all(name in tensors and tensors[name].shape[1:] == tensors[first].shape[1:] for name in names):
            tensors[first.replace(pieces[0], fused)] = stacked([tensors.pop(name) for name in names])
