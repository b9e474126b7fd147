"""A source that says only what a test tells it to, on a clock that moves only when it is told to."""

from itertools import pairwise
from pathlib import Path

from treadle.events import (
    Finished,
    Generated,
    Prefilled,
    Provenance,
    Queued,
    Ready,
    Result,
    Stepped,
    Waiting,
)
from treadle.request import Request, job_id
from treadle.runs.results import ResultsFile
from treadle.runs.resume import Ledger
from treadle.runs.run import RELEASES_AT_A_TIME, Run
from treadle.runs.schedule import Entry, Load, schedule

ENGINE = Provenance("someone/tiny", "abc123", "stored", "f16", "cpu", "avx2", "0.1.0")
START = 100.0


class Scripted:
    def __init__(self):
        self.run = None
        self.requests = []
        self.released = []
        self.cancelled = []
        self.cleared_before = []  # the jobs that were submitted next
        self.now = START
        self._events = []
        self._texts = {}
        self._times = {}
        self._steps = 0

    def submit(self, request):
        self.requests.append(request)
        self.released.append(self.now)
        return len(self.requests)

    def cancel(self, job):
        self.cancelled.append(job)
        self.finish(job, "cancelled")

    def pause(self, job):
        self.emit(Waiting(job, "paused by you", paused=True))

    def resume(self, job):
        self.emit(Waiting(job, ""))

    def clear_cache(self):
        self.cleared_before.append(len(self.requests) + 1)

    def poll(self, timeout=0.0):
        events, self._events = self._events, []
        return events

    def close(self):
        pass

    def emit(self, *events):
        self._events += events

    def start(self, prompt_tokens=40, engine=ENGINE):
        """The model is ready, and the jobs that this releases are in the queue."""
        self.emit(Ready(engine, 2, 8192, 16, 100, 64, self.now))
        for _ in range(1 + len(self.run.tickets) // RELEASES_AT_A_TIME):
            self.run.advance()
        for job, request in enumerate(self.requests, 1):
            self.emit(Queued(job, job_id(request, job), request, prompt_tokens, self.now))

    def prefill(self, job, computed=40, total=40, cached=0):
        self.emit(Prefilled(job, computed, total, cached, self.now))

    def generate(self, job, text, drafted=0, accepted=0):
        """One token."""
        pieces = self._texts.setdefault(job, [])
        pieces.append(text)
        self._times.setdefault(job, []).append(self.now)
        self.emit(Generated(job, text, len(pieces), drafted, accepted, self.now))

    def finish(self, job, reason="stop_token", **fields):
        request, released = self.requests[job - 1], self.released[job - 1]
        pieces, times = self._texts.get(job, []), self._times.get(job, [self.now])
        timed = {
            "text": "".join(pieces),
            "new_tokens": len(pieces),
            "prefill_s": times[0] - released,
            "decode_s": times[-1] - times[0],
            "itl_ms": [1000 * (later - earlier) for earlier, later in pairwise(times)],
            "request": request.to_fields() if isinstance(request, Request) else {},
        }
        result = Result(
            id=job_id(request, job),
            finish_reason=reason,
            released_at=released,
            meta=request.meta,
            engine=ENGINE,
            **timed | fields,
        )
        self.emit(Finished(job, result, self.now))

    def step(self, seconds=0.1, prefill_rows=0, held=0, cached=0, queue_reason="", gpus=()):
        self.now += seconds
        self._steps += 1
        self.emit(
            Stepped(self._steps, prefill_rows, 0, 0, held, cached, queue_reason, seconds, self.now, gpus)
        )


def scripted_run(jobs=3, path=Path("/dev/null"), settings=None, retry_errors=False, **load):
    """`jobs` is a count, or the requests or entries. The run moves on only when it is advanced."""
    if isinstance(jobs, int):
        jobs = [Request(prompt=f"question {number}") for number in range(1, jobs + 1)]
    entries = [job if isinstance(job, Entry) else Entry(job) for job in jobs]
    source, load, file = Scripted(), Load(**load), ResultsFile(path)
    try:
        ledger = Ledger(file, schedule(entries, load), load, settings or {}, retry_errors)
    except Exception:
        file.close()
        raise
    source.run = Run(source, ledger, clock=lambda: source.now)
    return source, source.run
