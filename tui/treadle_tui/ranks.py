"""What jobs are sorted by: a number for each job and order, the smallest first."""

import math
from array import array
from collections.abc import Callable, Mapping
from typing import Protocol, Self, TypeVar

from treadle.events import Result
from treadle.runs.report import latencies, ratio
from treadle.runs.schedule import MAX_JOBS

Value = TypeVar("Value")

# In these orders running jobs come first and waiting ones last, with the finished between them.
_FIGURES: dict[str, Callable[[Result], float]] = {
    "slowest": lambda result: -latencies(result)["e2el"],
    "ttft": lambda result: -latencies(result)["ttft"],
    "tokens": lambda result: -result.new_tokens,
    "tok/s": lambda result: ratio(result.new_tokens - 1, result.decode_s) or 1e30,
}
# By activity, finished jobs come in the order in which they ended, then those running, then those waiting.
ORDERS = ("activity", "number", *_FIGURES)


class ByJob(Protocol[Value]):
    """A value for each job's number: an array for a run, and `Sparse` where jobs come and go."""

    def __getitem__(self, number: int, /) -> Value: ...

    def __setitem__(self, number: int, value: Value, /) -> None: ...


class Sparse(dict[int, Value]):
    def __init__(self, default: Value, values: Mapping[int, Value] | None = None):
        super().__init__(values or {})
        self._default = default

    def __missing__(self, number: int) -> Value:
        return self._default


class Ranks:
    def __init__(self, jobs: int, columns: Mapping[str, ByJob[float]]):
        """No job has a number above `jobs`."""
        self._jobs = jobs
        self._finished = 0
        self.columns = columns

    @classmethod
    def for_run(cls, jobs: int) -> Self:
        return cls(MAX_JOBS, {name: array("f", [math.inf]) * (jobs + 1) for name in ORDERS})

    def grow(self, jobs: int) -> None:
        for column in self.columns.values():
            assert isinstance(column, array)
            column.extend([math.inf] * jobs)

    def activate(self, number: int, active: bool) -> None:
        self.columns["activity"][number] = self._jobs + number if active else math.inf
        for name in _FIGURES:
            self.columns[name][number] = -math.inf if active else math.inf

    def finish(self, number: int, result: Result) -> None:
        self._finished += 1
        self.columns["activity"][number] = self._finished
        for name, figure in _FIGURES.items():
            self.columns[name][number] = figure(result)

    def first_unfinished(self, order: str) -> float:
        """The rank at which the running jobs begin."""
        return self._jobs + 1 if order == "activity" else -math.inf
