"""A GGUF file's metadata and the places of its tensors.

The `gguf` package names the types. Its own reader is not used: it makes two arrays for each token, which for
Llama 3 takes 30 times as long and 600 MB, and it follows a damaged count until memory runs out.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from msgspec import Struct
from numpy.typing import NDArray

from treadle.checkpoint.files import reading
from treadle.errors import CheckpointError

VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
# Several times what the largest vocabularies need.
MOST_HEADER_BYTES, MOST_VALUES, MOST_TENSORS = 64 << 20, 4 << 20, 1 << 16
NUMBERS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class Place(Struct, frozen=True):
    path: Path
    start: int
    shape: tuple[int, ...]  # outermost first
    kind: GGMLQuantizationType

    @property
    def nbytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.kind]
        return int(math.prod(self.shape) // weights * size)

    def read(self) -> NDArray[np.uint8]:
        with reading(self.path):
            content = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.start)
        if len(content) < self.nbytes:
            raise CheckpointError(f"{self.path} is truncated")
        return content


class Header:
    def __init__(self, path: Path):
        self._path, self._at, self._values_left = path, 4, MOST_VALUES
        with reading(path), path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise CheckpointError(f"{path} is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as self._content:
                self._end = min(len(self._content), MOST_HEADER_BYTES)
                version, tensors, keys = self._numbers("IQQ")
                if version not in VERSIONS:
                    raise CheckpointError(f"{path}: GGUF version {version} is not supported, only 2 and 3")
                if max(tensors, keys) > MOST_TENSORS:
                    self._damaged(f"it claims {tensors:,} tensors and {keys:,} settings")
                self.metadata: dict[str, Any] = {self._string(): self._value() for _ in range(keys)}
                self.places = self._places(tensors)

    def _places(self, count: int) -> dict[str, Place]:
        entries: list[Any] = [(self._string(), self._shape(), *self._numbers("IQ")) for _ in range(count)]
        alignment = self.metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0:
            self._damaged("general.alignment is no positive number")
        end = data = self._at + -self._at % alignment
        places = {}
        for name, shape, kind, offset in sorted(entries, key=lambda entry: entry[-1]):
            if kind not in GGML_QUANT_SIZES:
                raise CheckpointError(f"{self._path}: tensor {name} has the unknown type {kind}")
            place = Place(self._path, data + offset, shape, GGMLQuantizationType(kind))
            if name in places or place.start < end or shape[-1] % GGML_QUANT_SIZES[kind][0] or 0 in shape:
                self._damaged(f"tensor {name} has an impossible shape or place")
            if (end := place.start + place.nbytes) > len(self._content):
                self._damaged(f"tensor {name} ends past the end of the file")
            places[name] = place
        return places

    def _shape(self) -> tuple[int, ...]:
        [rank] = self._numbers("I")
        if not 1 <= rank <= 4:
            self._damaged(f"a tensor has {rank:,} dimensions")
        return self._numbers(f"{rank}Q")[::-1]

    def _value(self) -> Any:
        [kind] = self._numbers("I")
        return self._values(*self._numbers("IQ")) if kind == GGUFValueType.ARRAY else self._values(kind, 1)[0]

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        self._values_left -= count
        if self._values_left < 0:
            self._damaged(f"its metadata claims over {MOST_VALUES:,} values")
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if kind not in NUMBERS:
            self._damaged(f"a setting has the unknown type {kind}")
        return list(self._numbers(f"{count}{NUMBERS[kind]}"))

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _numbers(self, form: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{form}", self._bytes(struct.calcsize(f"<{form}")))

    def _bytes(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        if self._at > self._end:
            self._damaged("its header has no end")
        return self._content[start : self._at]

    def _damaged(self, reason: str) -> NoReturn:
        raise CheckpointError(f"{self._path} is truncated or damaged ({reason})")
