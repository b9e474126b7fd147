"""The board of a server, whose jobs come without end."""

import math
from collections import deque
from collections.abc import Callable, Iterable

from treadle.events import Event
from treadle.network.arrivals import Arrived
from treadle.request import Request, Unreadable, job_id
from treadle_tui.board import Board
from treadle_tui.job import Job
from treadle_tui.ranks import ORDERS, Ranks, Sparse

FINISHED_ROWS = 1000
_FORGOTTEN = Unreadable(error="")


class ServeBoard(Board):
    """It keeps the unfinished jobs and the latest finished ones. The totals cover all."""

    def __init__(self, model: str, url: str, clock: Callable[[], float]):
        self._stages = Sparse("forgotten")
        self.columns = {name: Sparse(math.inf) for name in ORDERS}
        super().__init__(model, clock, 0, self._stages, Ranks(2**40, self.columns))
        self.url = url
        self.rows: dict[int, Job] = {}  # by number, in order
        self.on_forget: Callable[[int], None] = lambda _: None
        self._given: dict[int, Request | Unreadable] = {}
        self._finished_rows: deque[int] = deque()

    def fold(self, events: Iterable[Event | Arrived]) -> list[Job]:
        others = []
        for event in events:
            if isinstance(event, Arrived):
                self._arrived(event.job, event.request)
            else:
                others.append(event)
        return super().fold(others)

    @property
    def over(self) -> bool:
        return self.failure is not None

    def seconds_left(self) -> float | None:
        return None

    def job(self, number: int) -> Job:
        return self.rows.get(number) or Job(number, "", _FORGOTTEN, stage=self.stage_of[number])

    def given(self, number: int) -> Request | Unreadable:
        return self._given.get(number, _FORGOTTEN)

    def words(self, number: int) -> str:
        job = self.job(number)
        return "\n".join([*job.words(), job.error or ""])

    def why_held(self, number: int) -> str:
        return ""

    def headline(self) -> str:
        return self.url

    def _arrived(self, number: int, request: Request | Unreadable) -> None:
        job = self.rows[number] = self._live[number] = Job(number, job_id(request, number), request)
        self._given[number] = request
        self.total += 1
        self.longest_id = max(self.longest_id, len(job.id))
        self.most_samples = max(self.most_samples, request.n if isinstance(request, Request) else 1)
        self.stage_of[number] = "waiting"
        self.stages["waiting"] += 1
        self.on_move(number)

    def _remember(self, job: Job) -> Job:
        self._finished_rows.append(job.number)
        if len(self._finished_rows) > FINISHED_ROWS:
            oldest = self._finished_rows.popleft()
            self.on_forget(oldest)
            del self.rows[oldest], self._given[oldest], self._stages[oldest]
            for column in self.columns.values():
                column.pop(oldest, None)
        return job
