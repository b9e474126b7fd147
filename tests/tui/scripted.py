"""A source that says only what a test tells it to."""

from treadle.events import (
    Finished,
    Generated,
    Prefilled,
    Provenance,
    Queued,
    Ready,
    Result,
    Stepped,
)
from treadle.request import Request
from treadle_tui.session import Session

ENGINE = Provenance("someone/tiny", "abc123", "stored", "f16", "cpu", "avx2", "0.1.0")


class Scripted:
    def __init__(self):
        self.requests = []
        self.cancelled = []
        self.now = 100.0
        self._events = []
        self._texts = {}
        self._steps = 0

    def submit(self, request):
        self.requests.append(request)
        return len(self.requests)

    def cancel(self, job):
        self.cancelled.append(job)
        self.finish(job, "cancelled")

    def poll(self, timeout=0.0):
        events, self._events = self._events, []
        return events

    def close(self):
        pass

    def emit(self, *events):
        self._events += events

    def start(self, prompt_tokens=40):
        """The model is ready, and every job is in the queue."""
        self.emit(Ready(ENGINE, 2, 8192, 16, 100, 64, self.now))
        for job, request in enumerate(self.requests, 1):
            self.emit(Queued(job, request.id or str(job), request, prompt_tokens, self.now))

    def prefill(self, job, computed=40, total=40, cached=0):
        self.emit(Prefilled(job, computed, total, cached, self.now))

    def generate(self, job, text, drafted=0, accepted=0):
        """One token."""
        pieces = self._texts.setdefault(job, [])
        pieces.append(text)
        self.emit(Generated(job, text, len(pieces), drafted, accepted, self.now))

    def finish(self, job, reason="stop_token", **fields):
        pieces = self._texts.get(job, [])
        result = Result(
            id=self.requests[job - 1].id or str(job),
            text="".join(pieces),
            new_tokens=len(pieces),
            finish_reason=reason,
            released_at=0.0,
            engine=ENGINE,
            **fields,
        )
        self.emit(Finished(job, result, self.now))

    def step(self, seconds=0.1, prefill_rows=0, held=0, cached=0, queue_reason=""):
        self.now += seconds
        self._steps += 1
        self.emit(Stepped(self._steps, prefill_rows, 0, 0, held, cached, queue_reason, seconds, self.now))


def scripted_session(jobs=3):
    """`jobs` is a count, or the requests."""
    if isinstance(jobs, int):
        jobs = [Request(prompt=f"question {number}") for number in range(1, jobs + 1)]
    source = Scripted()
    return source, Session(source, ENGINE.model, jobs)
