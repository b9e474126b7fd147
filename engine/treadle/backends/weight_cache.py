"""Quantised weights on disk, since they take far longer to pack than to read back."""

import contextlib
import mmap
import os
import re
import shutil
import tempfile
import time
import weakref
from pathlib import Path

import numpy as np
import platformdirs
import xxhash
from numpy.typing import NDArray

from treadle.backends import host
from treadle.checkpoint import Tensors
from treadle.options import WeightFormat

# Raise this whenever the same checkpoint and formats would give other bytes, for the CPU or for a GPU.
LAYOUT_VERSION = 3
FOLDER_LIMIT_BYTES = 20 * 10**9
FREE_DISK_FOR_EACH_BYTE = 2  # of the model, or nothing is written
# Only these are pruned, since TREADLE_CACHE may name a folder that holds other things.
SAVED_NAME, DRAFT_PREFIX = re.compile(r"[0-9a-f]{32}-\w+-[0-9a-f]{16}"), ".treadle-draft-"
# A draft this old was left by a process that was killed while it saved.
ABANDONED_AFTER_S = 3600


def cache_folder() -> Path:
    return Path(os.environ.get("TREADLE_CACHE") or platformdirs.user_cache_dir("treadle")) / "weights"


class WeightCache:
    """One model's files. Each is named by a recipe, which has whatever else decides its bytes."""

    def __init__(self, tensors: Tensors, weights: WeightFormat, instruction_set: str, model_bytes: int):
        self._tensors, self._weights, self._model_bytes = tensors, weights, model_bytes
        # These round differently while fitting scales, and replay depends on every bit.
        self._instruction_set = instruction_set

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
        path = self._path(recipe)
        with contextlib.suppress(OSError):  # a full or read-only disk only makes the next start slower
            path.parent.mkdir(parents=True, exist_ok=True)
            _prune(path.parent, FOLDER_LIMIT_BYTES - packed.nbytes)
            if shutil.disk_usage(path.parent).free < FREE_DISK_FOR_EACH_BYTE * self._model_bytes:
                return
            with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=path.parent) as folder:
                draft = Path(folder) / path.name
                with draft.open("wb") as file:
                    file.write(packed.data)
                    file.write(xxhash.xxh3_128_digest(packed.data))
                draft.replace(path)

    def _path(self, recipe: object) -> Path:
        digest = xxhash.xxh3_64_hexdigest(repr((LAYOUT_VERSION, self._instruction_set, recipe)).encode())
        _in_use[self] = prefix = f"{self._tensors.content_hash}-{self._weights}-"
        return cache_folder() / f"{prefix}{digest}"


# The files of a model that is loading, or on a GPU, are not pruned. Those of a large one would otherwise
# push one another out at every start.
_in_use: weakref.WeakKeyDictionary[WeightCache, str] = weakref.WeakKeyDictionary()


def _prune(folder: Path, room: int) -> None:
    """Keeps the files that were used last. A process that has one of the others mapped is not disturbed."""
    entries, kept = [(path, path.lstat()) for path in folder.iterdir()], tuple(_in_use.values())
    room -= sum(status.st_size for path, status in entries if path.name.startswith(kept))
    for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime_ns):
        if path.name.startswith(kept):
            continue
        if path.name.startswith(DRAFT_PREFIX) and time.time() - status.st_mtime > ABANDONED_AFTER_S:
            shutil.rmtree(path, ignore_errors=True)
        elif SAVED_NAME.fullmatch(path.name) and (room := room - status.st_size) < 0:
            path.unlink(missing_ok=True)
