"""A checkpoint's weights, read one tensor at a time."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from treadle.checkpoint.files import reading
from treadle.checkpoint.views import View
from treadle.errors import CheckpointError

DTYPE_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
HASH_CHUNK_BYTES = 1 << 20


class Tensors:
    def __init__(self, settings: Sequence[Path], shards: Sequence[Path]):
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.views: dict[str, View] = {}  # these names are in `shapes` too
        self.aliases: dict[str, str] = {}  # from names that an adapter may use, to those that the model does
        self._item_bytes: dict[str, int] = {}
        self._homes: dict[str, tuple[Path, Any]] = {}
        self._hashed_files = (*filter(Path.exists, settings), *shards)
        for path in shards:
            self._add_shard(path)

    def define(self, name: str, view: View) -> None:
        """Lets a view of a stored tensor be read like one."""
        self.views[name] = view
        self.shapes[name] = view.shape(self.shapes[view.source])
        self._item_bytes[name] = self._item_bytes[view.source]

    def read(self, name: str) -> NDArray[Any]:
        """A new array, in the stored dtype."""
        if view := self.views.get(name):
            return view.of(self.read(view.source))
        # It gives numpy the bfloat16 that safetensors asks for, and is too slow to import for a dry run.
        import ml_dtypes  # noqa: F401

        path, shard = self._homes[name]
        with reading(path, SafetensorError):
            tensor: NDArray[Any] = shard.get_tensor(name)
        return tensor

    def nbytes(self, name: str) -> int:
        return math.prod(self.shapes[name]) * self._item_bytes[name]

    @cached_property
    def content_hash(self) -> str:
        digest = xxhash.xxh3_128()
        for path in self._hashed_files:
            with reading(path), path.open("rb") as file:
                while chunk := file.read(HASH_CHUNK_BYTES):
                    digest.update(chunk)
        return digest.hexdigest()

    def _add_shard(self, path: Path) -> None:
        with reading(path):
            try:
                # The pages of a mapped file would count as this process's memory.
                shard: Any = safe_open(path, framework="numpy", backend="pread")
            except SafetensorError as error:
                raise CheckpointError(f"{path} is truncated or damaged ({error})") from None
        for name in shard.keys():  # noqa: SIM118 (it cannot be iterated)
            header = shard.get_slice(name)
            if name in self._homes:
                raise CheckpointError(f"tensor {name} is in both {self._homes[name][0]} and {path}")
            if header.get_dtype() not in DTYPE_BYTES:
                raise CheckpointError(
                    f"{path}: tensor {name} is {header.get_dtype()}; supported: {', '.join(DTYPE_BYTES)}"
                )
            self.shapes[name] = tuple(header.get_shape())
            self._item_bytes[name] = DTYPE_BYTES[header.get_dtype()]
            self._homes[name] = path, shard
