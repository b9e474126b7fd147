"""The state of a run, folded from its events. Every mode draws from this."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from treadle.events import (
    Event,
    Failed,
    Finished,
    Generated,
    Loading,
    Prefilled,
    Queued,
    Ready,
    Stepped,
    Waiting,
)
from treadle.request import Request, Unreadable, job_id
from treadle.runs.report import ratio
from treadle_tui.job import Job
from treadle_tui.pace import Pace, expected_tokens


class Board:
    """Totals are kept up as events arrive, so that nothing here costs more with more jobs."""

    def __init__(self, model: str):
        self.model = model
        self.jobs: dict[int, Job] = {}
        self.stages: Counter[str] = Counter()
        self.loading: Loading | None = None
        self.ready: Ready | None = None
        self.failure: Failed | None = None
        self.last_step: Stepped | None = None
        self.pace = Pace(0.0)
        self.finished = 0
        self.output_tokens = 0
        self.started_prompt_tokens = 0
        self.cached_tokens = 0
        self.draft_tokens = 0
        self.accepted_draft_tokens = 0
        self.preemptions = 0
        self.longest_id = 0
        self.longest_prompt = 0
        self.longest_output = 0
        self._last_finish = 0.0
        # The jobs that the engine has accepted and not finished, and the most work that they can need.
        self._accepted = 0
        self._prompt_left = 0
        self._output_left = 0

    def add(self, number: int, request: Request | Unreadable) -> None:
        self.jobs[number] = Job(number, job_id(request, number), request)
        self.stages["waiting"] += 1
        self.longest_id = max(self.longest_id, len(request.id or ""))

    def fold(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Generated():
                    self._generated(self.jobs[event.job], event)
                case Stepped():
                    self.last_step = event
                    self.pace.record(event, self.output_tokens)
                case Prefilled():
                    self._prefilled(self.jobs[event.job], event)
                case Waiting():
                    self._waiting(self.jobs[event.job], event)
                case Queued():
                    self._queued(self.jobs[event.job], event)
                case Finished():
                    self._finished(self.jobs[event.job], event)
                case Loading():
                    self.loading = event
                case Ready():
                    self.ready = event
                    self.pace = Pace(event.time)
                case Failed():
                    self.failure = event

    @property
    def over(self) -> bool:
        return self.failure is not None or self.finished == len(self.jobs)

    @property
    def running(self) -> int:
        return self.stages["prefill"] + self.stages["generating"]

    @property
    def hit_rate(self) -> float | None:
        return ratio(self.cached_tokens, self.started_prompt_tokens)

    @property
    def draft_efficiency(self) -> float | None:
        return ratio(self.accepted_draft_tokens, self.draft_tokens)

    def why_waiting(self, job: Job) -> str:
        """The reason that a job gets no work, or "" if it does."""
        if job.reason or job.stage != "waiting":
            return job.reason
        if not self.ready:
            return "the model is loading"
        return (self.last_step and self.last_step.queue_reason) or "in the queue"

    def elapsed(self, now: float) -> float:
        """Seconds since the model was ready. The clock stops with the last job."""
        if not self.ready:
            return 0.0
        return max(0.0, (self._last_finish if self.over else now) - self.ready.time)

    def seconds_left(self) -> float | None:
        if self.over or not self._accepted:
            return None
        # Jobs that the engine has not looked at yet are taken to be like the others.
        jobs = len(self.jobs) - self.finished
        prompt = self._prompt_left / self._accepted * (1 - (self.hit_rate or 0.0))
        early_stops = self.stages["stop_token"] + self.stages["stop_string"]
        output = expected_tokens(self._output_left / self._accepted, self.output_tokens, early_stops)
        return self.pace.seconds_for(jobs * prompt, jobs * output)

    def _queued(self, job: Job, event: Queued) -> None:
        job.id, job.request, job.queued_at = event.id, event.request, event.time
        job.prompt_tokens = event.prompt_tokens
        job.max_new_tokens = event.request.max_new_tokens
        self._set_progress(job, 0, event.prompt_tokens)
        self.longest_prompt = max(self.longest_prompt, job.prompt_tokens)
        self.longest_output = max(self.longest_output, job.max_new_tokens)
        self._accepted += 1
        self._output_left += job.max_new_tokens

    def _waiting(self, job: Job, event: Waiting) -> None:
        job.reason = event.reason
        if event.preempted:
            job.preemptions += 1
            self.preemptions += 1
            self._set_progress(job, 0, job.prompt_tokens + job.new_tokens)
            self._move(job, "waiting")

    def _prefilled(self, job: Job, event: Prefilled) -> None:
        if job.started_at is None:
            # The event comes at the end of a step, and the job was admitted at its start.
            job.started_at = max(self.last_step.time if self.last_step else 0.0, job.queued_at or 0.0)
            job.cached_tokens = event.cached
            self.cached_tokens += event.cached
            self.started_prompt_tokens += job.prompt_tokens
        job.reason = ""
        self._set_progress(job, event.computed, event.total)
        self._move(job, "prefill")

    def _generated(self, job: Job, event: Generated) -> None:
        if job.stage != "generating":
            self._move(job, "generating")
            self._set_progress(job, job.prompt_tokens, job.prompt_tokens)
            if job.first_token_at is None:
                job.first_token_at = event.time
        job.reason = ""
        job.text += event.text
        job.last_token_at = event.time
        self._set_counts(job, event.new_tokens, event.draft_tokens, event.accepted_draft_tokens)

    def _finished(self, job: Job, event: Finished) -> None:
        result = event.result
        job.result = msgspec.structs.replace(
            result, prompt_token_ids=[], token_ids=[], itl_ms=[], logprobs=None, request={}
        )
        job.id, job.text, job.reason = result.id, result.text, ""
        self._set_counts(job, result.new_tokens, result.draft_tokens, result.accepted_draft_tokens)
        self._move(job, result.finish_reason)
        if job.queued_at is not None:
            self._accepted -= 1
            self._prompt_left -= job.to_compute - job.computed
            self._output_left -= job.max_new_tokens - job.new_tokens
        self.finished += 1
        self._last_finish = event.time

    def _move(self, job: Job, stage: str) -> None:
        self.stages[job.stage] -= 1
        self.stages[stage] += 1
        job.stage = stage

    def _set_progress(self, job: Job, computed: int, total: int) -> None:
        self._prompt_left += (total - computed) - (job.to_compute - job.computed)
        job.computed, job.to_compute = computed, total

    def _set_counts(self, job: Job, new_tokens: int, drafted: int, accepted: int) -> None:
        gained = new_tokens - job.new_tokens
        self.output_tokens += gained
        self._output_left -= gained
        job.new_tokens = new_tokens
        if drafted != job.draft_tokens:
            self.draft_tokens += drafted - job.draft_tokens
            self.accepted_draft_tokens += accepted - job.accepted_draft_tokens
            job.draft_tokens, job.accepted_draft_tokens = drafted, accepted
