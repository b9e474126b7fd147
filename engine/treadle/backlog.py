"""Jobs that have been submitted, and that no engine has been given yet."""

import heapq
from collections import Counter
from contextlib import suppress

from msgspec.structs import replace

from treadle.request import Request, Unreadable

Entry = tuple[int, Request | Unreadable, float]  # a job's number, its request, and when it was released


class Occurrences:
    """Counts equal requests as they are submitted, so that their seeds do not depend on when they run."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[bytes, int]] = Counter()

    def count(self, identity: bytes, choice: int | None) -> int:
        """Returns how many came before."""
        key = identity, choice or 0
        self._counts[key] += 1
        return self._counts[key] - 1

    def counted(self, request: Request | Unreadable) -> Request | Unreadable:
        if isinstance(request, Request) and request.occurrence is None:
            with suppress(TypeError, ValueError, RecursionError):  # the engine converts or refuses those
                return replace(request, occurrence=self.count(request.identity(), request.choice))
        return request


class Backlog:
    """The highest priority first, and then in order of submission."""

    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}
        self._order: list[tuple[int, int]] = []  # a heap, which may still name jobs that were taken

    def add(self, job: int, request: Request | Unreadable, released: float) -> None:
        self._entries[job] = job, request, released
        priority = getattr(request, "priority", 0)
        heapq.heappush(self._order, (-priority if isinstance(priority, int) else 0, job))

    def next_priority(self) -> int | None:
        while self._order and self._order[0][1] not in self._entries:
            heapq.heappop(self._order)
        return -self._order[0][0] if self._order else None

    def take_next(self, most: int) -> list[Entry]:
        """They all have the same priority."""
        taken: list[Entry] = []
        priority = self.next_priority()
        while priority is not None and len(taken) < most and self.next_priority() == priority:
            taken.append(self._entries.pop(self._order[0][1]))
        return taken

    def take(self, jobs: list[int]) -> list[Entry]:
        return [self._entries.pop(job) for job in jobs if job in self._entries]
