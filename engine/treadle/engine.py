"""The Python API."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from collections.abc import Sequence as Ids
from importlib.metadata import version
from os import PathLike, fspath
from time import perf_counter
from typing import Any, Self

import msgspec
import numpy as np

from treadle.backends import host
from treadle.backends.batch import PAGE_TOKENS, Floats, Span
from treadle.backends.loading import check_options, count_pages, load_backend
from treadle.checkpoint import Checkpoint
from treadle.decoding.generator import Generator
from treadle.decoding.job import Job, located
from treadle.decoding.text import Pieces
from treadle.errors import OptionError, RequestError, TreadleError, explained
from treadle.events import Event, Finished, Generated, Loading, OnLoading, Provenance, Queued, Ready, Result
from treadle.models import build_program, check_supported
from treadle.options import DEFAULT_MODEL, Options
from treadle.preparation import Preparer
from treadle.request import Request, Unreadable, job_id
from treadle.scheduling.pages import Sequence


class Engine:
    """A loaded model and its jobs. `options` are the fields of `Options`. Any thread may call it."""

    def __init__(
        self,
        model: str | PathLike[str] = DEFAULT_MODEL,
        *,
        on_loading: OnLoading | None = None,
        **options: Any,
    ):
        self.options = chosen = _checked(options)
        on_loading = on_loading or (lambda _: None)
        self._checkpoint = checkpoint = Checkpoint.open(fspath(model), on_loading)
        check_supported(checkpoint)
        tensors = checkpoint.tensors()
        on_loading(Loading("load", 0, sum(map(tensors.nbytes, tensors.shapes))))
        program = build_program(checkpoint, tensors)
        pages, threads = count_pages([(program, tensors)], chosen), chosen.threads or host.usable_threads()
        backend = load_backend(program, tensors, chosen, pages=pages, threads=threads, on_loading=on_loading)
        provenance = Provenance(
            model=checkpoint.name,
            checkpoint=tensors.content_hash,
            weights=chosen.weights,
            kv=chosen.cache_format,
            backend=backend.name,
            instruction_set=backend.instruction_set,
            version=version("treadle"),
            replayable=chosen.backend == "native" and chosen.prefill == "exact",
        )
        self._loaded: Generator | None = Generator(backend, provenance, pages, chosen)
        self._preparer = Preparer(
            checkpoint, seed=chosen.seed, cache_tokens=chosen.cache_tokens or pages * PAGE_TOKENS
        )
        self._pieces = Pieces(checkpoint.tokenizer)
        self._lock = threading.RLock()
        self._submitted = 0
        self._cancels: deque[int] = deque()
        self._channels: dict[int, deque[Event]] = {}  # of the jobs that `generate` and `stream` wait for
        self._unclaimed: list[Event] = []
        self.ready = Ready(
            provenance, threads, program.context_tokens, PAGE_TOKENS, pages, chosen.max_batch, perf_counter()
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives back the model's memory and threads. Unfinished jobs are dropped."""
        with self._lock:
            self._loaded = None

    def generate(self, requests: Iterable[Request]) -> list[Result]:
        """Runs the requests together. A request that cannot run gives an `error` result."""
        if isinstance(requests, Request | str):
            raise TypeError("generate takes a list of Requests")
        results = {event.job: event.result for event in self._follow(requests) if type(event) is Finished}
        return [results[job] for job in sorted(results)]

    def stream(self, request: Request) -> Iterator[str]:
        """Yields text as it is made. Raises `RequestError` if the job fails; leaving early cancels it."""
        for event in self._follow([request]):
            if isinstance(event, Generated) and event.text:
                yield event.text
            elif isinstance(event, Finished) and event.result.error:
                raise RequestError(event.result.error)

    def logits(self, token_ids: Ids[int]) -> Floats:
        """One float32 row a position, computed afresh."""
        with self._lock:
            sequence = Sequence(0, self._preparer.checked_ids(token_ids))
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

    def submit(self, request: Request | Unreadable, *, released: float | None = None) -> int:
        """Queues a job and returns its number. Its clock starts at `released`, a `time.perf_counter()`."""
        if not isinstance(request, Request | Unreadable):
            raise TypeError(f"expected a Request, not {type(request).__name__}")
        released = perf_counter() if released is None else released
        with self._lock:
            generator, number = self._generator, self._submitted + 1
            try:
                job = self._make_job(number, request, released)
            except RequestError as error:
                generator.events.append(
                    Finished(number, self._refusal(number, request, released, error), released)
                )
            else:
                generator.add(job)
                generator.events.append(Queued(number, job.id, job.request, job.prompt_tokens, released))
            self._submitted = number
            return number

    def cancel(self, job: int) -> None:
        """The job ends as `cancelled` at the next step, unless it has ended already."""
        if job <= self._submitted:
            self._cancels.append(job)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do or to tell."""
        return bool(self._generator.jobs or self._generator.events or self._unclaimed or self._cancels)

    def step(self) -> list[Event]:
        """Runs one batch, and returns the events since the last call.

        If it raises, all jobs have ended with an error, and the next call returns their results.
        """
        with self._lock:
            self._advance()
            events, self._unclaimed = self._unclaimed, []
            return events

    @property
    def _generator(self) -> Generator:
        if self._loaded is None:
            raise TreadleError("the engine is closed")
        return self._loaded

    def _advance(self, *, keep_steps: bool = True) -> None:
        generator = self._generator
        while self._cancels:
            generator.cancel(self._cancels.popleft())
        if generator.jobs:
            generator.step()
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
        unfinished = set()
        try:
            for request in requests:
                with self._lock:
                    job = self.submit(request)
                    self._channels[job] = channel
                    unfinished.add(job)
            while unfinished:
                with self._lock:
                    while not channel:
                        self._advance(keep_steps=False)
                while channel:
                    event = channel.popleft()
                    if type(event) is Finished:
                        unfinished.remove(event.job)
                    yield event
        finally:
            for job in unfinished:
                self.cancel(job)

    def _make_job(self, number: int, request: Request | Unreadable, released: float) -> Job:
        if isinstance(request, Unreadable):
            raise RequestError(request.error)
        prepared = self._preparer.prepare(request)
        return Job(
            Sequence(number, prepared.token_ids),
            prepared.request,
            occurrence=prepared.occurrence,
            released=released,
            pieces=self._pieces,
            eos_ids=self._checkpoint.eos_ids,
            vocabulary=self._checkpoint.tokenizer.size,
        )

    def _refusal(
        self, number: int, request: Request | Unreadable, released: float, error: RequestError
    ) -> Result:
        return Result(
            id=job_id(request, number),
            finish_reason="error",
            error=located(str(error), request.origin),
            released_at=released + self._generator.unix_offset,
            meta=request.meta,
            engine=self.ready.engine,
        )


def _checked(options: dict[str, Any]) -> Options:
    try:
        checked = msgspec.convert(options, Options)
    except msgspec.ValidationError as error:
        raise OptionError(explained(error)) from None
    check_options(checked)
    return checked
