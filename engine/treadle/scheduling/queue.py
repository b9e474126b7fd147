"""Jobs as the scheduler sees them, and the order in which they wait."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Generic, TypeVar

from treadle.scheduling.pages import Sequence


class Group:
    """A job's sequences. They start and are preempted together, and reach their ends in the same step."""

    __slots__ = ("number", "passed_over", "preempted", "priority", "reason", "sequences", "width")

    def __init__(self, number: int, sequences: list[Sequence], *, width: int = 1, priority: int = 0):
        self.number = number
        self.sequences = sequences
        self.width = width  # the most sequences that it will ever have
        self.priority = priority
        self.passed_over = 0
        self.preempted = False
        self.reason = ""  # why it waits

    def lost_pages(self) -> None:
        """Called when it stops running. It may swap its sequences for the ones to start again from."""


G = TypeVar("G", bound=Group)


class Queue(Generic[G]):
    """The highest priority first, and then in order of arrival."""

    def __init__(self) -> None:
        self._lanes: dict[int, OrderedDict[G, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def __contains__(self, group: G) -> bool:
        return group in self._lanes.get(group.priority, ())

    def __iter__(self) -> Iterator[G]:
        return chain.from_iterable(self._lanes[priority] for priority in sorted(self._lanes, reverse=True))

    def count_from(self, priority: int) -> int:
        return sum(len(lane) for each, lane in self._lanes.items() if each >= priority)

    def add(self, group: G, *, first: bool = False) -> None:
        lane = self._lanes.setdefault(group.priority, OrderedDict())
        lane[group] = None
        lane.move_to_end(group, last=not first)

    def remove(self, group: G) -> None:
        del self._lanes[group.priority][group]
        if not self._lanes[group.priority]:
            del self._lanes[group.priority]
