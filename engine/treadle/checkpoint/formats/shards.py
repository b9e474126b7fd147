"""Safetensors and PyTorch files, as they are."""

import math
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from treadle.checkpoint.files import reading
from treadle.checkpoint.stored import Index, Stored
from treadle.errors import CheckpointError

TORCH_DTYPES = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "bool": "BOOL",
}
# The pages of a mapped file count as this process's memory until it is unmapped.
MOST_MAPPED_BYTES = 8 << 20

Named = Iterator[tuple[str, Stored]]


def open_shards(paths: Sequence[Path], reader: Callable[[Path], Named] | None = None) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    homes: dict[str, Path] = {}
    for path in paths:
        for name, tensor in (reader or (_pickled if path.suffix == ".bin" else _safetensors))(path):
            if name in homes:
                raise CheckpointError(f"tensor {name} is in both {homes[name]} and {path}")
            homes[name] = path
            is_causal_mask = tensor.dtype in {"BOOL", "U8"} and len(tensor.shape) == 4
            if not is_causal_mask:
                tensors[name] = tensor
    return tensors


def _safetensors(path: Path) -> Named:
    with reading(path):
        try:
            shard: Any = safe_open(path, framework="numpy", backend="pread")
        except SafetensorError as error:
            raise CheckpointError(f"{path} is truncated or damaged ({error})") from None

    def read(name: str) -> NDArray[Any]:
        with reading(path, SafetensorError):
            tensor: NDArray[Any] = shard.get_tensor(name)
        return tensor

    def read_part(name: str, index: Index) -> NDArray[Any]:
        # `pread` would read the whole tensor for each part.
        with reading(path, SafetensorError), safe_open(path, framework="numpy") as mapped:
            part: NDArray[Any] = mapped.get_slice(name)[index]
        return part

    for name in shard.keys():  # noqa: SIM118 (it cannot be iterated)
        header = shard.get_slice(name)
        shape, dtype = tuple(header.get_shape()), header.get_dtype()
        bits = re.search(r"\d+", dtype)
        nbytes = math.prod(shape) * int(bits[0] if bits else 8) // 8
        yield name, Stored(shape, dtype, nbytes, partial(read, name), read_part=partial(read_part, name))


def _pickled(path: Path) -> Named:
    import torch  # it takes seconds, so only these files wait for it

    file = _Pickled(path)
    state = file.load()
    if not isinstance(state, dict):
        raise CheckpointError(f"{path} holds no dictionary of tensors")
    for name, tensor in state.items():
        if not (isinstance(name, str) and torch.is_tensor(tensor) and tensor.layout == torch.strided):
            raise CheckpointError(f"{path}: {name} is not a plain tensor")
        if tensor.is_meta or tensor.nbytes > tensor.untyped_storage().nbytes():
            raise CheckpointError(f"{path}: tensor {name} has more values than the file holds")
        dtype = str(tensor.dtype).removeprefix("torch.")
        shape, read = tuple(tensor.shape), partial(file.read, name)
        yield name, Stored(shape, TORCH_DTYPES.get(dtype, dtype), tensor.nbytes, read, read_part=read)


class _Pickled:
    def __init__(self, path: Path):
        import torch

        self._path = self._mappable = path
        self._state: Any = None
        self._mapped_bytes = 0
        with reading(path):
            path.stat()
            if not zipfile.is_zipfile(path):  # the layout from before PyTorch 1.6 cannot be read in parts
                self._copy = tempfile.NamedTemporaryFile(prefix="treadle-")  # noqa: SIM115 (it lasts as long as this)
                self._mappable = Path(self._copy.name)
                torch.save(self._load(path, mmap=False), self._copy.name)

    def load(self) -> Any:
        return self._load(self._mappable, mmap=True)

    def read(self, name: str, index: Index = ()) -> NDArray[Any]:
        import ml_dtypes
        import torch

        self._state = self._state or self.load()
        tensor = self._state[name].detach()[index]
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > MOST_MAPPED_BYTES:
            self._state, self._mapped_bytes = None, 0
        is_bfloat = tensor.dtype == torch.bfloat16
        array = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat else tensor.numpy()
        copy: NDArray[Any] = array.copy()
        return copy

    def _load(self, path: Path, *, mmap: bool) -> Any:
        import torch

        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        except UnpicklingError:
            raise CheckpointError(
                f"{self._path} is damaged, or holds more than tensors; no code from a checkpoint is run"
            ) from None
        except Exception as error:  # a broken pickle can fail in any way
            reason = str(error).partition(". ")[0] or type(error).__name__
            raise CheckpointError(f"{self._path} is truncated or damaged ({reason})") from None
