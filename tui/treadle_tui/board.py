"""The state of a run, folded from its events. Every mode draws from this."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable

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
from treadle.request import Request
from treadle.runs.report import ratio
from treadle.runs.run import Run
from treadle_tui.job import Job
from treadle_tui.pace import Pace, expected_tokens
from treadle_tui.ranks import Ranks

# More than any screen shows.
JOBS_REMEMBERED = 300


class Board:
    """Totals are kept up as events arrive, so that nothing here costs more with more jobs.

    Only jobs that the source holds are in memory. The others are made when they are asked for,
    from their ticket or from the results file, so a run of any length stays the same size.
    """

    def __init__(self, model: str, run: Run):
        self.model = model
        self.run = run
        self.total = len(run.tickets)
        self.stage_of = ["waiting"] * (self.total + 1)  # by a job's number
        self.stages = Counter(waiting=self.total)
        self.ranks = Ranks(self.total)
        self.on_move: Callable[[int], None] = lambda _: None  # takes a job whose stage has changed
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
        requests = [ticket.request for ticket in run.tickets]
        self.longest_id = max(len(request.id or "") for request in requests)
        self.most_samples = max(request.n if isinstance(request, Request) else 1 for request in requests)
        self.longest_prompt = 0
        self.longest_output = 0
        self._live: dict[int, Job] = {}
        self._remembered: dict[int, Job] = {}
        self._last_finish = 0.0
        self._early_stops = 0
        # The jobs that the engine has accepted and not finished, and the most work that they can need.
        self._accepted = 0
        self._prompt_left = 0
        self._output_left = 0
        self._ever_accepted: Counter[str] = Counter()
        for number in filter(run.ledger.has, range(1, self.total + 1)):
            self._resumed(number)

    def job(self, number: int) -> Job:
        if job := self._live.get(number) or self._remembered.get(number):
            return job
        ticket = self.run.tickets[number - 1]
        if self.stage_of[number] == "waiting":
            return Job(number, ticket.id, ticket.request)
        return self._remember(Job.finished_earlier(number, ticket, self.run.ledger.read(number)))

    def words(self, number: int) -> str:
        """What a filter searches: a job's id, prompt, extra columns, answer and error."""
        ticket = self.run.tickets[number - 1]
        job = self._live.get(number) or Job(number, ticket.id, ticket.request)
        parts = [job.id, *(text for _, text in job.turns()), *map(str, job.request.meta.values()), job.text]
        if number not in self._live and self.stage_of[number] != "waiting":
            record = self.run.ledger.read(number)
            parts += [record.text, record.error or ""]
        return "\n".join(parts)

    def fold(self, events: Iterable[Event]) -> list[Job]:
        """Returns the jobs that finished."""
        finished = []
        for event in events:
            match event:
                case Generated():
                    self._generated(self._hold(event.job), event)
                case Stepped():
                    self.last_step = event
                    self.pace.record(event, self.output_tokens)
                case Prefilled():
                    self._prefilled(self._hold(event.job), event)
                case Waiting():
                    self._waiting(self._hold(event.job), event)
                case Queued():
                    self._queued(self._hold(event.job), event)
                case Finished():
                    finished.append(self._hold(event.job))
                    self._finished(finished[-1], event)
                case Loading():
                    self.loading = event
                case Ready():
                    self.ready = event
                    self.pace = Pace(event.time)
                case Failed():
                    self.failure = event
        if self.ready and not self.over and self._accepted == self.stages["paused"]:
            self.pace.rest(self.run.clock(), self.output_tokens)
        return finished

    @property
    def over(self) -> bool:
        return self.failure is not None or self.finished == self.total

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
        if job.queued_at is None and (held := self.run.why_held(job.number)):
            return held
        return (self.last_step and self.last_step.queue_reason) or "in the queue"

    def elapsed(self, now: float) -> float:
        """Seconds since the model was ready. The clock stops with the last job."""
        if not self.ready:
            return 0.0
        return max(0.0, (self._last_finish if self.over else now) - self.ready.time)

    def seconds_left(self) -> float | None:
        seen = self._ever_accepted
        if self.over or not seen["jobs"]:
            return None

        def output(limit: float) -> float:
            return expected_tokens(limit, self.output_tokens, self._early_stops)

        # Jobs that the engine has not looked at yet are taken to be like the others.
        unseen = self.total - self.finished - self._accepted
        prompt = self._prompt_left + unseen * seen["prompt"] / seen["jobs"]
        new = self._accepted * output(self._output_left / max(1, self._accepted))
        new += unseen * output(seen["output"] / seen["jobs"])
        return self.pace.seconds_for(prompt * (1 - (self.hit_rate or 0.0)), new)

    def _hold(self, number: int) -> Job:
        if (job := self._live.get(number)) is None:
            job = self._live[number] = self.job(number)
        return job

    def _remember(self, job: Job) -> Job:
        if len(self._remembered) == JOBS_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        self._remembered[job.number] = job
        return job

    def _resumed(self, number: int) -> None:
        record = self.run.ledger.read(number)
        self.finished += 1
        self.longest_prompt = max(self.longest_prompt, record.prompt_tokens)
        self.longest_output = max(self.longest_output, record.request.get("max_new_tokens", 0))
        self.ranks.finish(number, record)
        self._set_stage(number, record.finish_reason)

    def _queued(self, job: Job, event: Queued) -> None:
        job.id, job.request, job.queued_at = event.id, event.request, event.time
        job.prompt_tokens = event.prompt_tokens
        job.max_new_tokens = event.request.max_new_tokens
        self._set_progress(job, 0, event.prompt_tokens)
        self.longest_prompt = max(self.longest_prompt, job.prompt_tokens)
        self.longest_output = max(self.longest_output, job.max_new_tokens)
        self._accepted += 1
        self._output_left += job.max_new_tokens
        self._ever_accepted.update(jobs=1, prompt=job.prompt_tokens, output=job.max_new_tokens)

    def _waiting(self, job: Job, event: Waiting) -> None:
        job.reason = event.reason
        if event.preempted:
            job.preemptions += 1
            self.preemptions += 1
            self._set_progress(job, 0, job.prompt_tokens + job.new_tokens)
        if event.paused:
            self._move(job, "paused")
        elif event.preempted or job.stage == "paused":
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
                self.pace.first_tokens.add(event.time - (job.queued_at or event.time))
        job.reason = ""
        job.text += event.text
        if job.new_tokens:
            self.pace.token_gaps.add(event.time - job.last_token_at)
        job.last_token_at = event.time
        self._set_counts(job, event.new_tokens, event.draft_tokens, event.accepted_draft_tokens)

    def _finished(self, job: Job, event: Finished) -> None:
        result = event.result
        job.keep(result)
        self._set_counts(job, result.new_tokens, result.draft_tokens, result.accepted_draft_tokens)
        self.ranks.finish(job.number, result)
        self._move(job, result.finish_reason)
        self._remember(self._live.pop(job.number))
        self._early_stops += result.finish_reason not in {"length", "error", "cancelled"}
        if job.queued_at is not None:
            self._accepted -= 1
            self._prompt_left -= job.to_compute - job.computed
            self._output_left -= job.max_new_tokens - job.new_tokens
        self.finished += 1
        self._last_finish = event.time

    def _move(self, job: Job, stage: str) -> None:
        if stage != job.stage:
            job.stage = stage
            if not job.result:
                self.ranks.activate(job.number, stage != "waiting" or job.started_at is not None)
            self._set_stage(job.number, stage)

    def _set_stage(self, number: int, stage: str) -> None:
        self.stages[self.stage_of[number]] -= 1
        self.stages[stage] += 1
        self.stage_of[number] = sys.intern(stage)
        self.on_move(number)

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
