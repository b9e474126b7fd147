"""A GGUF file's metadata and the places of its tensors, as the `gguf` package reads them."""

import math
from mmap import mmap
from pathlib import Path
from typing import Any, cast

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from gguf.gguf_reader import READER_SUPPORTED_VERSIONS, GGUFReader, ReaderField
from msgspec import Struct
from numpy.typing import NDArray

from treadle.checkpoint.files import reading
from treadle.errors import CheckpointError

# Several times what the largest models need.
MOST_HEADER_BYTES, MOST_VALUES, MOST_ENTRIES = 64 << 20, 4 << 20, 1 << 16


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
        with reading(path), path.open("rb") as file, np.errstate(over="raise"):
            if file.read(4) != b"GGUF":
                raise CheckpointError(f"{path} is not a GGUF file")
            version = int.from_bytes(file.read(4), "little")
            if version and version not in READER_SUPPORTED_VERSIONS:  # or big-endian, which the package takes
                raise CheckpointError(f"{path}: GGUF version {version} is not supported, only 2 and 3")
            try:
                reader = _Reader(path)
                self.metadata, self.places = reader.metadata(), reader.places()
            except (ValueError, LookupError, ArithmeticError) as error:
                raise CheckpointError(f"{path} is truncated or damaged ({error})") from None


class _Reader(GGUFReader):
    """The package's own trusts every count, and takes seconds over a vocabulary."""

    def __init__(self, path: Path):
        self._path, self._values_left = path, MOST_VALUES
        super().__init__(path)

    def metadata(self) -> dict[str, Any]:
        return {
            key: str(field.parts[-1].data, errors="replace")  # a stray byte in a title is no reason to refuse
            if field.types == [GGUFValueType.STRING]
            else field.contents()
            for key, field in self.fields.items()
        }

    def places(self) -> dict[str, Place]:
        places, end = {}, self.data_offset
        for tensor in sorted(self.tensors, key=lambda tensor: tensor.data_offset):
            shape = tuple(tensor.shape.tolist()[::-1])
            if tensor.data_offset < end or 0 in shape or not 1 <= len(shape) <= 4:
                raise ValueError(f"tensor {tensor.name} has an impossible shape or place")
            places[tensor.name] = Place(self._path, tensor.data_offset, shape, tensor.tensor_type)
            end = tensor.data_offset + tensor.n_bytes
        return places

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        end = offset + int(count) * np.dtype(dtype).itemsize
        if end > len(self.data) or (end > MOST_HEADER_BYTES and not hasattr(self, "data_offset")):
            raise ValueError(f"it claims at least {end:,} bytes")
        return np.frombuffer(self.data, dtype, count, offset)

    def _build_fields(self, offs: int, count: int) -> int:
        if (most := max(count, self.fields["GGUF.tensor_count"].contents())) > MOST_ENTRIES:
            raise ValueError(f"it claims {most:,} tensors or settings")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        """An array is one part, where the package makes one or two of each element."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = self._get(orig_offs, "<u4, <u8").item()
        self._values_left -= count
        if self._values_left < 0:
            raise ValueError(f"its metadata claims over {MOST_VALUES:,} values")
        end = orig_offs + 12
        if kind == GGUFValueType.STRING:
            header, strings = cast(mmap, self.data.base), []  # quicker to slice than an array
            limit = min(len(header), MOST_HEADER_BYTES)
            for _ in range(count):
                start = end + 8
                if (end := start + int.from_bytes(header[end:start], "little")) > limit:
                    raise ValueError("its header has no end")
                strings.append(header[start:end].decode(errors="replace"))
            values = np.array(strings, object)
        elif kind in self.gguf_scalar_to_np:
            values = self._get(end, self.gguf_scalar_to_np[kind], count)
            end += values.nbytes
        else:
            raise ValueError(f"a setting has the unknown type {kind}")
        return end - orig_offs, [values], [0], [GGUFValueType.ARRAY]

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        if (kind := field.parts[-2].item()) not in GGML_QUANT_SIZES:
            raise CheckpointError(f"{self._path}: tensor {field.name} has the unknown type {kind}")
        return field
