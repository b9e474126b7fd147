"""Hands each job's events to the client that waits for them. All of it runs on the server's event loop."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from treadle.events import Event, Failed, Finished, Generated, Queued, Ready, Source
from treadle.network.arrivals import Arrived
from treadle.network.server.errors import ApiError
from treadle.network.server.metrics import Metrics
from treadle.request import Request, Unreadable

Watcher = Callable[[Sequence[Event | Arrived]], None]


class Line:
    """One call's events. They pile up here while its client is slow, and so delay nobody."""

    def __init__(self) -> None:
        self.jobs: dict[int, int] = {}  # those unfinished -> their choice's index
        self.failure: ApiError | None = None
        self.places = 1  # that it takes up in the queue
        self.on_complete: Callable[[], None] = lambda: None
        self._events: list[tuple[int, Queued | Generated | Finished]] = []
        self._waiter: asyncio.Future[None] | None = None  # at every token, an Event would cost more

    def put(self, event: Queued | Generated | Finished) -> None:
        self._events.append((self.jobs[event.job], event))
        self._wake()
        if type(event) is Finished:
            del self.jobs[event.job]
            if not self.jobs:
                self.on_complete()

    def fail(self, failure: ApiError) -> None:
        self.failure = failure
        self._wake()

    async def take(self) -> list[tuple[int, Queued | Generated | Finished]]:
        if not (self._events or self.failure):
            self._waiter = asyncio.Future()
            await self._waiter
        events, self._events = self._events, []
        if self.failure and not events:
            raise self.failure
        return events

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Switchboard:
    def __init__(self, source: Source, watcher: Watcher, metrics: Metrics, max_queue: int):
        self.failure: ApiError | None = None
        self._source, self._watcher, self._metrics = source, watcher, metrics
        self._max_queue = max_queue
        self._ready: Ready | None = None
        self._settled = asyncio.Event()
        self._lines: dict[int, Line] = {}
        self._places = 0  # taken by open calls
        self._unheard: set[int] = set()  # unfinished jobs that no client waits for

    async def ready(self) -> Ready:
        await self._settled.wait()
        if self.failure:
            raise ApiError(self.failure.status, str(self.failure))
        assert self._ready
        return self._ready

    @contextmanager
    def line(self) -> Iterator[Line]:
        """A call's place in the queue, from before its body is read. Leaving cancels its jobs."""
        self._make_room(1)
        line = Line()
        try:
            yield line
        finally:
            self._places -= line.places
            for job in line.jobs:
                del self._lines[job]
                self._unheard.add(job)
                self._source.cancel(job)

    def submit(self, line: Line, samples: Sequence[Request]) -> None:
        if self.failure:
            raise ApiError(self.failure.status, str(self.failure))
        self._make_room(len(samples) - line.places)
        line.places = len(samples)
        for index, sample in enumerate(samples):
            job = self._submit(sample)
            self._lines[job], line.jobs[job] = line, index

    def note_refusal(self, refused: Unreadable) -> None:
        """Gives a call that made no job a row, so that the operator sees why."""
        self._unheard.add(self._submit(refused))

    def dispatch(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, (Generated, Queued, Finished)):
                if line := self._lines.get(event.job):
                    line.put(event)
                if type(event) is Finished:
                    self._lines.pop(event.job, None)
                    self._unheard.discard(event.job)
            elif isinstance(event, Ready):
                self._ready = event
                self._settled.set()
            elif isinstance(event, Failed):
                self.stop("the engine has stopped")
        self._metrics.count(events)
        self._watcher(events)

    def stop(self, reason: str) -> None:
        self.failure = self.failure or ApiError(503, reason)
        self._settled.set()
        for line in self._lines.values():
            line.fail(self.failure)

    def _submit(self, request: Request | Unreadable) -> int:
        job = self._source.submit(request)
        self._metrics.arrive(job)
        self._watcher([Arrived(job, request)])
        return job

    def _make_room(self, places: int) -> None:
        if self._places + len(self._unheard) + places > self._max_queue:
            raise ApiError(429, f"the queue is full, at {self._max_queue:,} jobs", "rate_limit_exceeded")
        self._places += places
