"""What this computer, and the container that the process is in, allow."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from treadle import _cpu
from treadle.errors import OptionError

HUGE_PAGE_BYTES = 2 << 20


def usable_threads(root: Path = Path("/")) -> int:
    """A thread more than the quota pays for would stall the others whenever the group is throttled."""
    allowed = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group / "cpu.max") + _numbers(
            group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        )
        if len(quota) == 2:
            allowed.append(quota[0] // quota[1])
    return max(1, min(allowed))


def usable_memory(root: Path = Path("/")) -> int:
    limits: list[int] = [psutil.virtual_memory().total]
    for group in _control_groups(root, "memory"):
        limits += _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    return min(limits)


def require_memory(*, weights: int, cache: int, memory: int | None = None) -> None:
    memory = usable_memory() if memory is None else memory
    if weights + cache > memory:
        raise OptionError(
            f"the weights ({weights / 1e9:.1f} GB) and the cache ({cache / 1e9:.1f} GB) "
            f"do not fit in {memory / 1e9:.1f} GB of memory; "
            + ("ask for fewer --cache-tokens" if weights < memory else "try narrower --weights")
        )


def instruction_set() -> str:
    available = _cpu.instruction_sets()
    chosen = os.environ.get("TREADLE_ISA") or available[0]
    if chosen not in available:
        raise OptionError(f"TREADLE_ISA is {chosen!r}, but this processor runs {', '.join(available)}")
    return chosen


def reserve_memory(size: int) -> NDArray[np.uint8]:
    """Zeroed bytes that take memory only once written, on huge pages where the system has them."""
    memory = as_huge_pages(mmap.mmap(-1, size + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE))
    start = -memory.ctypes.data % HUGE_PAGE_BYTES
    return memory[start : start + size]


def as_huge_pages(mapping: mmap.mmap) -> NDArray[np.uint8]:
    with contextlib.suppress(AttributeError, OSError):  # only some kernels have them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of each group above it, in cgroup versions 1 and 2."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """No limit is written as "max" or -1."""
    words = (word for file in files if os.access(file, os.R_OK) for word in file.read_text().split())
    return [int(word) for word in words if word.isdigit()]
