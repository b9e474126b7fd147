"""The state of a run, folded from its events. Every mode draws from this."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable

from treadle.events import (
    Continued,
    Event,
    Failed,
    Finished,
    Generated,
    Halted,
    Loading,
    Placed,
    Prefilled,
    Queued,
    Ready,
    Stepped,
    Waiting,
)
from treadle.request import Request, Unreadable
from treadle.runs.report import ratio
from treadle.runs.steering import EngineClock
from treadle_tui.job import Job
from treadle_tui.pace import Pace, expected_tokens, recent
from treadle_tui.ranks import ByJob, Ranks


class Board(ABC):
    """Totals are kept up as events arrive, so that nothing here costs more with more jobs.

    A subclass knows which jobs there are, and keeps those that the source does not hold.
    """

    def __init__(
        self, model: str, clock: Callable[[], float], total: int, stage_of: ByJob[str], ranks: Ranks
    ):
        self.model = model
        self.clock = EngineClock(clock)
        self.total = total
        self.stage_of = stage_of
        self.stages = Counter(waiting=total)
        self.ranks = ranks
        self.on_move: Callable[[int], None] = lambda _: None  # takes a job whose stage has changed
        self.on_growth: Callable[[range], None] = lambda _: None  # takes the jobs that were added
        self.loading: Loading | None = None
        self.ready: Ready | None = None
        self.failure: Failed | None = None
        self.last_step: Stepped | None = None
        self.pace = Pace(0.0)
        self.finished = 0
        self.output_tokens = 0
        self.uncounted = False  # whether a server has given text without saying how many tokens it is
        self.started_prompt_tokens = 0
        self.cached_tokens = 0
        self.draft_tokens = 0
        self.accepted_draft_tokens = 0
        self.preemptions = 0
        self.longest_id = 0
        self.most_samples = 1
        self.most_replicas = 0
        self.longest_prompt = 0
        self.longest_output = 0
        self._live: dict[int, Job] = {}
        self._last_finish = 0.0
        self._idle_s = 0.0  # between the last job's end and the adding of another
        self._early_stops = 0
        # The jobs that the engine has accepted and not finished, and the most work that they can need.
        self._accepted = 0
        self._prompt_left = 0
        self._output_left = 0
        self._ever_accepted: Counter[str] = Counter()

    @abstractmethod
    def job(self, number: int) -> Job: ...

    @abstractmethod
    def given(self, number: int) -> Request | Unreadable:
        """A job's request before the source resolved it."""

    @abstractmethod
    def words(self, number: int) -> str:
        """What a filter searches: a job's id, prompt, extra columns, answer and error."""

    @abstractmethod
    def why_held(self, number: int) -> str:
        """Why a job has not reached the source, or "" if it has."""

    @abstractmethod
    def headline(self) -> str:
        """What the title says before its facts about the engine, if anything."""

    @abstractmethod
    def _remember(self, job: Job) -> Job:
        """Takes a job that has finished."""

    def added(self, number: int) -> str | None:
        """How a job joined the run, if it was not there from the start."""
        return None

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
                case Placed():
                    self._hold(event.job).replica = event.replica
                case Finished():
                    finished.append(self._hold(event.job))
                    self._finished(finished[-1], event)
                case Halted() | Continued():
                    self.clock.follow(event)
                case Loading():
                    self.loading = event
                case Ready():
                    self.ready = event
                    self.most_replicas = max(self.most_replicas, event.replicas)
                    self.model = event.engine.model if event.engine.url else self.model
                    self.pace = Pace(event.time)
                case Failed():
                    self.failure = event
        if self.ready and not self.over and (self.remote or self._accepted == self.stages["paused"]):
            self.pace.rest(self.clock(), self.output_tokens)
        return finished

    @property
    def over(self) -> bool:
        return self.failure is not None or self.finished == self.total

    @property
    def remote(self) -> bool:
        """Whether the jobs run on a server, whose steps and cache cannot be seen."""
        return bool(self.ready and self.ready.engine.url)

    @property
    def running(self) -> int:
        return self.stages["prefill"] + self.stages["generating"]

    def output_rate(self) -> float | None:
        """Of late, or once the run is over, of all of it."""
        if self.uncounted or (self.remote and not self.output_tokens):
            return None
        if self.over:
            return ratio(self.output_tokens, self.elapsed(self.clock()))
        return recent(self.pace.output_rates)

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
        if job.queued_at is None and (held := self.why_held(job.number)):
            return held
        return (self.last_step and self.last_step.queue_reason) or "in the queue"

    def elapsed(self, now: float) -> float:
        """Seconds since the model was ready. The clock stops with the last job."""
        if not self.ready:
            return 0.0
        return max(0.0, (self._last_finish if self.over else now) - self.ready.time - self._idle_s)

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

    def _queued(self, job: Job, event: Queued) -> None:
        job.id, job.request, job.queued_at = event.id, event.request, event.time
        job.prompt_tokens, job.remote = event.prompt_tokens, self.remote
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
        if event.restarted:
            job.text, job.first_token_at = "", None
            self._set_counts(job, 0, 0, 0)
            self._set_progress(job, 0, job.prompt_tokens)
        if event.paused:
            self._move(job, "paused")
        elif event.preempted or event.restarted or job.stage == "paused":
            self._move(job, "waiting")

    def _prefilled(self, job: Job, event: Prefilled) -> None:
        if job.started_at is None:
            # The event comes at the end of a step, and the job was admitted at its start.
            job.started_at = max(self.last_step.time if self.last_step else 0.0, job.queued_at or 0.0)
            if job.remote:
                job.prompt_tokens = event.total
            else:
                self._count_hits(job, event.cached)
        job.reason = ""
        self._set_progress(job, event.computed, event.total)
        self._move(job, "prefill")

    def _generated(self, job: Job, event: Generated) -> None:
        if job.stage == "generating" or job.new_tokens:
            self.pace.token_gaps.add(event.time - job.last_token_at)
        if job.stage != "generating":
            if job.started_at is None:
                job.started_at = event.time
            self._move(job, "generating")
            self._set_progress(job, job.prompt_tokens, job.prompt_tokens)
            if job.first_token_at is None:
                job.first_token_at = event.time
                self.pace.first_tokens.add(event.time - (job.queued_at or event.time))
        job.reason = ""
        job.text += event.text
        job.held = event.held
        job.last_token_at = event.time
        self._set_counts(job, event.new_tokens, event.draft_tokens, event.accepted_draft_tokens)

    def _finished(self, job: Job, event: Finished) -> None:
        result = event.result
        job.keep(result)
        if job.remote and result.prompt_tokens:
            job.prompt_tokens = result.prompt_tokens
            self.longest_prompt = max(self.longest_prompt, job.prompt_tokens)
            self._set_progress(job, job.prompt_tokens, job.prompt_tokens)
            if "cached_tokens" not in result.absent:
                self._count_hits(job, result.cached_tokens)
        self.uncounted |= "new_tokens" in result.absent and bool(result.text)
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

    def _count_hits(self, job: Job, cached: int) -> None:
        job.cached_tokens = cached
        self.cached_tokens += cached
        self.started_prompt_tokens += job.prompt_tokens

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
