"""The Python API."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from collections.abc import Sequence as Ids
from os import PathLike, fspath
from time import sleep
from typing import Any, Self

import msgspec
import numpy as np

from treadle.assembly import Assembly, assemble, resolved
from treadle.backends.batch import Floats, Span
from treadle.backends.loading import check_options
from treadle.checkpoint import Checkpoint
from treadle.clock import Clock
from treadle.commands import Inspect
from treadle.debugging.inspection import inspect
from treadle.decoding.generator import Generator
from treadle.decoding.reports import located
from treadle.errors import OptionError, RequestError, TreadleError, explained
from treadle.events import CacheMap, Event, Finished, Generated, Inspection, OnLoading, Queued, Result
from treadle.options import DEFAULT_MODEL, Options
from treadle.request import Request, Unreadable, job_id
from treadle.scheduling.pages import Sequence

# How often `generate` and `stream` look whether another thread has resumed their jobs.
PAUSED_POLL_S = 0.005


class Engine:
    """A loaded model and its jobs. `options` are the fields of `Options`. Any thread may call it."""

    def __init__(
        self,
        model: str | PathLike[str] = DEFAULT_MODEL,
        *,
        on_loading: OnLoading | None = None,
        clock: Clock | None = None,
        **options: Any,
    ):
        self.options = resolved(_checked(options))
        self.clock = clock or Clock()
        on_loading = on_loading or (lambda _: None)
        self._checkpoint = Checkpoint.open(fspath(model), on_loading, self.options)
        self._loaded: Assembly | None = assemble(self._checkpoint, self.options, on_loading, self.clock)
        self.ready = self._loaded.ready
        self._lock = threading.RLock()
        self._submitted = 0
        self._stepping = False
        self._commands: deque[Callable[[Generator], None]] = deque()  # for the next step
        self._channels: dict[int, deque[Event]] = {}  # of the jobs that `generate` and `stream` wait for
        self._unclaimed: list[Event] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives back the model's memory and threads. Unfinished jobs are dropped."""
        with self._lock:
            self._loaded = None

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        """Runs the requests together, and returns `n` results for each. One that cannot run gives errors."""
        if isinstance(requests, Request | str):
            raise TypeError("generate takes a list of Requests")
        results = {event.job: event.result for event in self._follow(requests) if type(event) is Finished}
        return [results[job] for job in sorted(results)]

    def stream(self, request: Request) -> Iterator[str]:
        """Yields text as it is made. Raises `RequestError` if the job fails; leaving early cancels it."""
        if isinstance(request, Request) and len(request.samples()) > 1:
            raise RequestError("a stream is one text, so `n` must be 1; `generate` gives several")
        for event in self._follow([request]):
            if isinstance(event, Generated) and event.text:
                yield event.text
            elif isinstance(event, Finished) and event.result.error:
                raise RequestError(event.result.error)

    def logits(self, token_ids: Ids[int]) -> Floats:
        """One float32 row a position, computed afresh."""
        with self._lock:
            sequence = Sequence(self._assembly.preparer.checked_ids(token_ids))
            pool, count = self._generator.scheduler.pool, len(sequence.tokens)
            if not pool.grow(sequence, count):
                raise RequestError(
                    f"{count} tokens need {pool.pages_for(count)} pages; {pool.available} are free"
                )
            try:
                logits = np.empty((count, self._checkpoint.config["vocab_size"]), np.float32)
                for start in range(0, count, self.options.step_tokens):
                    stop = min(start + self.options.step_tokens, count)
                    span = Span(sequence.tokens, start, stop, (), sequence.pages, stop - start, None)
                    logits[start:stop] = self._generator.backend.logits([span])
                return logits
            finally:
                pool.release(sequence)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._checkpoint.tokenizer.encode(text, add_special_tokens)

    def decode(self, token_ids: Ids[int], *, skip_special_tokens: bool = False) -> str:
        return self._checkpoint.tokenizer.decode(token_ids, skip_special_tokens)

    def submit(
        self, request: Request | Unreadable, *, released: float | None = None, number: int | None = None
    ) -> int:
        """Queues a job and returns its number. Its clock starts at `released`, a `clock.now()`.

        A request for `n` samples makes that many jobs, numbered in a row. A caller that submits out of
        turn may give every job its `number` itself.
        """
        if not isinstance(request, Request | Unreadable):
            raise TypeError(f"expected a Request, not {type(request).__name__}")
        released = self.clock.now() if released is None else released
        with self._lock:
            first = number or self._submitted + 1
            samples: Ids[Request | Unreadable] = request.samples()
            for job, sample in enumerate(samples, first):
                self._generator.events.append(self._queue(job, sample, released))
                self._submitted = max(self._submitted, job)
            return first

    def cancel(self, job: int) -> None:
        """The job ends as `cancelled` at the next step, unless it has ended already."""
        self._command(Generator.cancel, job)

    def pause(self, job: int) -> None:
        """From the next step the job gets no work, and its clock stands still, until `resume`."""
        self._command(Generator.pause, job)

    def resume(self, job: int) -> None:
        self._command(Generator.resume, job)

    def clear_cache(self) -> None:
        """Forgets the prefixes that no job holds, and the finished answers that drafts draw on."""
        self._commands.append(Generator.clear_cache)

    def configure(
        self, *, max_batch: int | None = None, drafts: bool | None = None, probabilities: bool | None = None
    ) -> None:
        """Changes what is given. With `probabilities`, every `Generated` has its tokens' logprobs."""
        with self._lock:
            if max_batch is not None:
                self._generator.scheduler.max_batch = _checked({"max_batch": max_batch}).max_batch
            if drafts is not None:
                self._generator.drafter.enabled = drafts
            if probabilities is not None:
                self._generator.tell_tokens(probabilities)

    def inspect(self, job: int | Result | Inspect) -> Inspection:
        """The candidates at each token of a job, running or finished. No other job notices."""
        if not isinstance(job, Inspect):
            job = Inspect(job=job) if isinstance(job, int) else job.inspection_order()
        with self._lock, self.clock.stopped():
            return inspect(self._assembly, job)

    def cache_map(self) -> CacheMap:
        with self._lock:
            return self._generator.cache_map()

    def waiting(self, priority: int) -> int:
        """How many jobs of this priority or a higher one are in the queue."""
        return self._generator.scheduler.waiting.count_from(priority)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do or to tell. Paused jobs do not count."""
        return bool(self._generator.has_work or self._generator.events or self._unclaimed or self._commands)

    def step(self, *, rows: bool = True) -> list[Event]:
        """Runs one batch, and returns the events since the last call. Without `rows` it only obeys and tells.

        If it raises, all jobs have ended with an error, and the next call returns their results.
        """
        with self._lock:
            self._advance(rows=rows)
            events, self._unclaimed = self._unclaimed, []
            return events

    @property
    def _assembly(self) -> Assembly:
        if self._loaded is None:
            raise TreadleError("the engine is closed")
        return self._loaded

    @property
    def _generator(self) -> Generator:
        return self._assembly.generator

    def _command(self, command: Callable[[Generator, int], None], job: int) -> None:
        if job <= self._submitted:
            self._commands.append(lambda generator: command(generator, job))

    def _advance(self, *, rows: bool = True, keep_steps: bool = True) -> None:
        generator = self._generator
        if self._stepping:
            raise TreadleError("the engine cannot be run from inside its own step")
        while self._commands:
            self._commands.popleft()(generator)
        if rows and generator.has_work:
            self._stepping = True
            try:
                generator.step()
            finally:
                self._stepping = False
        events, generator.events = generator.events, []
        if not self._channels:
            self._unclaimed += events
            return
        for event in events:
            job = getattr(event, "job", None)
            if job in self._channels:
                self._channels[job].append(event)
                if type(event) is Finished:
                    del self._channels[job]
            elif job or keep_steps:
                self._unclaimed.append(event)

    def _follow(self, requests: Iterable[Request]) -> Iterator[Event]:
        """Submits the requests and yields their events, stepping whenever none is waiting."""
        channel: deque[Event] = deque()
        unfinished: set[int] = set()
        try:
            for request in requests:
                with self._lock:
                    jobs = range(self.submit(request), self._submitted + 1)
                    self._channels |= dict.fromkeys(jobs, channel)
                    unfinished.update(jobs)
            while unfinished:
                with self._lock:
                    if not channel:
                        self._advance(keep_steps=False)
                    idle = not (channel or self._generator.has_work)
                if idle:
                    sleep(PAUSED_POLL_S)
                while channel:
                    event = channel.popleft()
                    if type(event) is Finished:
                        unfinished.remove(event.job)
                    yield event
        finally:
            for job in unfinished:
                self.cancel(job)

    def _queue(self, number: int, request: Request | Unreadable, released: float) -> Queued | Finished:
        try:
            if isinstance(request, Unreadable):
                raise RequestError(request.error)
            job = self._assembly.make_job(number, request, released)
        except RequestError as error:
            choice = getattr(request, "choice", None)
            refusal = Result(
                id=job_id(request, number),
                occurrence=getattr(request, "occurrence", None) or 0,
                choice=choice if isinstance(choice, int) else 0,
                finish_reason="error",
                error=located(str(error), request.origin),
                released_at=released + self._generator.unix_offset,
                meta=request.meta,
                engine=self.ready.engine,
            )
            return Finished(number, refusal, released)
        self._generator.add(job)
        return Queued(number, job.id, job.request, job.prompt_tokens, released)


def _checked(options: dict[str, Any]) -> Options:
    try:
        checked = msgspec.convert(options, Options)
    except msgspec.ValidationError as error:
        raise OptionError(explained(error)) from None
    check_options(checked)
    return checked
