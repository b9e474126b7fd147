"""The one form that every quantised format is read into."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Join = Callable[[list[NDArray[Any]]], NDArray[Any]]


class Layout(Struct, frozen=True, kw_only=True):
    """What is known of a quantised matrix before its codes are read."""

    bits: int
    group: int  # inputs that share a scale; the last group may be short
    has_offsets: bool = False
    order: bytes = b""  # int32s, where stored input i is input order[i]; empty if they are in order
    narrow_from: int | None = None  # the codes of stored inputs from this one on would fit in 4 bits

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def permutation(self) -> NDArray[np.int32] | None:
        return as_permutation(self.order)

    @classmethod
    def common(cls, layouts: Sequence[Self | None]) -> Self | None:
        """One that holds the codes of each exactly, if there is one."""
        known = [layout for layout in layouts if layout]
        if len(known) < len(layouts) or len({layout.order for layout in known}) > 1:
            return None
        starts = [layout.narrow_from for layout in known if layout.bits > 4]
        return cls(
            bits=max(layout.bits for layout in known),
            group=math.gcd(*(layout.group for layout in known)),
            has_offsets=any(layout.has_offsets for layout in known),
            order=known[0].order,
            narrow_from=None if None in starts else max(filter(None, starts), default=None),
        )


def as_permutation(order: bytes) -> NDArray[np.int32] | None:
    return np.frombuffer(order, np.int32) if order else None


def as_order(permutation: NDArray[Any]) -> bytes:
    in_order = np.array_equal(permutation, np.arange(len(permutation)))
    return b"" if in_order else permutation.astype(np.int32).tobytes()


class Codes(Struct, frozen=True):
    """weight = scale * (code - middle - offset)"""

    layout: Layout
    codes: Bytes  # [outputs, stored inputs]
    scales: Floats  # [outputs, groups]
    offsets: Floats | None = None

    @classmethod
    def joined(cls, parts: Sequence[Self], layout: Layout, join: Join) -> Self:
        """`join` stacks anything that has a row for each output."""
        parts = [part.recast(layout) for part in parts]
        offsets = [part.offsets for part in parts if part.offsets is not None]
        codes, scales = join([part.codes for part in parts]), join([part.scales for part in parts])
        return cls(layout, codes, scales, join(offsets) if offsets else None)

    def rows(self, select: Callable[[NDArray[Any]], NDArray[Any]]) -> Self:
        return self.joined([self], self.layout, lambda parts: select(parts[0]))

    def recast(self, layout: Layout) -> Self:
        """The same weights in wider codes, in groups that divide these, or with offsets."""
        lift = layout.middle - self.layout.middle
        offsets = np.zeros_like(self.scales) if layout.has_offsets and self.offsets is None else self.offsets
        owners = np.arange(0, self.codes.shape[1], layout.group) // self.layout.group

        def regrouped(factors: Floats) -> Floats:
            return factors if layout.group == self.layout.group else factors[:, owners]

        codes = self.codes + np.uint8(lift) if lift else self.codes
        return type(self)(
            layout, codes, regrouped(self.scales), None if offsets is None else regrouped(offsets)
        )

    def dequantised(self) -> Floats:
        outputs, inputs = self.codes.shape
        values = np.zeros((outputs, self.scales.shape[1], self.layout.group), np.float32)
        stored = values.reshape(outputs, -1)[:, :inputs]
        stored[...] = self.codes
        with np.errstate(invalid="ignore", over="ignore"):  # whoever runs them reports what is not finite
            values -= self.layout.middle
            if self.offsets is not None:
                values -= self.offsets[..., None]
            values *= self.scales[..., None]
        order = self.layout.permutation
        return np.ascontiguousarray(stored if order is None else stored[:, np.argsort(order)])


def unpacked(words: NDArray[Any], bits: int) -> Bytes:
    """Each row of 32-bit words is a string of bits, lowest first, and gives a row of values."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    span = bits // math.gcd(bits, 8)  # the fewest bytes that hold whole values
    octets = octets.reshape(len(words), -1, span)
    values = np.empty((*octets.shape[:2], span * 8 // bits), np.uint8)
    for index in range(values.shape[2]):
        byte, shift = divmod(index * bits, 8)
        value = octets[..., byte] >> shift
        if shift + bits > 8:
            value |= octets[..., byte + 1] << (8 - shift)
        values[..., index] = value & ((1 << bits) - 1)
    return values.reshape(len(words), -1)
