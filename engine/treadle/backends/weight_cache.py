"""Quantised weights on disk, since they take far longer to pack than to read back."""

import contextlib
import mmap
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import platformdirs
import xxhash
from msgspec import Struct
from numpy.typing import NDArray

from treadle.backends import host
from treadle.checkpoint import Tensors
from treadle.options import WeightFormat

# Raise this whenever the same checkpoint and formats would give other bytes, for the CPU or for a GPU.
LAYOUT_VERSION = 3
FOLDER_LIMIT_BYTES = 20 * 10**9
# Only these are pruned, since TREADLE_CACHE may name a folder that holds other things.
SAVED_NAME, DRAFT_PREFIX = re.compile(r"[0-9a-f]{32}-\w+-[0-9a-f]{16}"), ".treadle-draft-"
# A draft this old was left by a process that was killed while it saved.
ABANDONED_AFTER_S = 3600


def cache_folder() -> Path:
    return Path(os.environ.get("TREADLE_CACHE") or platformdirs.user_cache_dir("treadle")) / "weights"


class WeightCache(Struct, frozen=True):
    """One model's files. Each is named by a recipe, which has whatever else decides its bytes."""

    tensors: Tensors
    weights: WeightFormat
    instruction_set: str  # these round differently while fitting scales, and replay depends on every bit
    model_bytes: int

    def read(self, recipe: object, size: int) -> NDArray[np.uint8] | None:
        """None if the file is missing or damaged."""
        path = self._path(recipe)
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            content = host.as_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            if xxhash.xxh3_128_digest(content[:size].data) == content[size:].tobytes():
                with contextlib.suppress(OSError):
                    os.utime(path)  # so that it is the last to be pruned
                return content[:size]
        return None

    def write(self, recipe: object, packed: NDArray[np.uint8]) -> None:
        """Replaces the file in one move, since another process may have it mapped."""
        path, digest = self._path(recipe), xxhash.xxh3_128_digest(packed.data)
        with contextlib.suppress(OSError):  # a full or read-only disk only makes the next start slower
            path.parent.mkdir(parents=True, exist_ok=True)
            # A model's last file must not push out its first.
            _prune(path.parent, max(FOLDER_LIMIT_BYTES, self.model_bytes * 1.01) - packed.nbytes)
            with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=path.parent) as folder:
                draft = Path(folder) / path.name
                with draft.open("wb") as file:
                    file.write(packed.data)
                    file.write(digest)
                draft.replace(path)

    def _path(self, recipe: object) -> Path:
        digest = xxhash.xxh3_64_hexdigest(repr((LAYOUT_VERSION, self.instruction_set, recipe)).encode())
        return cache_folder() / f"{self.tensors.content_hash}-{self.weights}-{digest}"


def _prune(folder: Path, room: float) -> None:
    """Keeps the files that were used last. A process that has one of the others mapped is not disturbed."""
    entries = [(path, path.lstat()) for path in folder.iterdir()]
    for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime_ns):
        if path.name.startswith(DRAFT_PREFIX) and time.time() - status.st_mtime > ABANDONED_AFTER_S:
            shutil.rmtree(path, ignore_errors=True)
        elif SAVED_NAME.fullmatch(path.name) and (room := room - status.st_size) < 0:
            path.unlink(missing_ok=True)
