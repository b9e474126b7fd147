"""The step: plan, draft, run one batch, commit, and say what happened."""

import time

from treadle.backends.batch import Backend, Span
from treadle.clock import Clock
from treadle.decoding import reports
from treadle.decoding.drafting.drafter import Drafter
from treadle.decoding.job import Job
from treadle.events import (
    CacheMap,
    Drafted,
    Event,
    Finished,
    FinishReason,
    Prefilled,
    Provenance,
    Stepped,
    Waiting,
)
from treadle.options import Options
from treadle.scheduling.pages import PagePool
from treadle.scheduling.scheduler import Plan, Scheduler


class Generator:
    def __init__(
        self,
        backend: Backend,
        drafter: Drafter,
        provenance: Provenance,
        pool: PagePool,
        options: Options,
        clock: Clock,
    ):
        self.jobs: dict[int, Job] = {}
        self.events: list[Event] = []  # since the engine last took them
        self.clock = clock
        self.unix_offset = time.time() - clock.now()
        self.backend = backend
        self.drafter = drafter
        self.scheduler: Scheduler[Job] = Scheduler(
            pool, max_batch=options.max_batch, step_tokens=options.step_tokens
        )
        self._provenance = provenance
        self._step_tokens = options.step_tokens
        self._paused: dict[Job, float] = {}  # since when
        self._tells_tokens = False
        self._steps = 0

    @property
    def has_work(self) -> bool:
        return len(self.jobs) > len(self._paused)

    def add(self, job: Job) -> None:
        self.jobs[job.number] = job
        self.scheduler.add(job)

    def cancel(self, number: int) -> None:
        if job := self.jobs.get(number):
            if job not in self._paused:
                self.scheduler.remove(job)
            self._interrupt(job, "cancelled")

    def pause(self, number: int) -> None:
        """Its pages stay cached for as long as no other job needs the room."""
        if (job := self.jobs.get(number)) and job not in self._paused:
            self.scheduler.remove(job)
            self._paused[job] = self.clock.now()
            self.events.append(Waiting(number, "paused", paused=True))

    def resume(self, number: int) -> None:
        if (job := self.jobs.get(number)) and job in self._paused:
            job.paused_s += self.clock.now() - self._paused.pop(job)
            self.scheduler.add(job, first=job.admitted is not None)
            self.events.append(Waiting(number, ""))

    def clear_cache(self) -> None:
        self.scheduler.pool.forget()
        self.drafter.clear()

    def tell_tokens(self, always: bool) -> None:
        """Whether `Generated` has the tokens of jobs that asked for no logprobs."""
        self._tells_tokens = always
        for job in self.scheduler.running:
            job.tell_tokens(always)

    def cache_map(self) -> CacheMap:
        pool = self.scheduler.pool
        return CacheMap(
            [-1 if page in pool.cached else count for page, count in enumerate(pool.holders)],
            {
                job.number: list(dict.fromkeys(page for each in job.sequences for page in each.pages))
                for job in self.scheduler.running
            },
        )

    def step(self) -> None:
        try:
            self._step()
        except BaseException as error:
            # The step may have stopped anywhere, so no page can be trusted.
            old = self.scheduler
            pool = PagePool(old.pool.size, old.pool.page_tokens)
            self.scheduler = Scheduler(pool, max_batch=old.max_batch, step_tokens=self._step_tokens)
            for job in list(self.jobs.values()):
                self._interrupt(job, "error", f"the engine stopped: {error!r}")
            raise

    def _step(self) -> None:
        began = self.clock.now()
        plan, pool = self.scheduler.plan(), self.scheduler.pool
        self._start(plan)
        planned, rows = self.clock.now(), self._step_tokens - plan.budget
        if self.drafter.enabled and (decoding := [job for job in plan.groups if not job.prefilling]):
            self.drafter.propose(decoding, pool, rows=rows, budget=plan.budget)
        drafted = self.clock.now()
        spans: list[Span] = []
        batch = []
        for job in plan.groups:
            spans += (own := job.spans())
            if job.prefilling:
                batch.append((job.number, sum(span.stop - span.start for span in own), 0, 0))
            else:
                batch.append((job.number, 0, len(own), len(job.draft)))
        _, prefills, decodes, drafts = map(sum, zip(*batch, strict=True))

        started = self.clock.now()
        sampled, logprobs = self.backend.sample(spans)
        now = self.clock.now()

        accepted = self._commit(plan.groups, sampled, logprobs, now)
        if not prefills:
            self.drafter.observe(rows=decodes, drafts=drafts, accepted=accepted, seconds=now - started)
        self._steps += 1
        self.events.append(
            Stepped(
                step=self._steps,
                prefill_rows=prefills,
                decode_rows=decodes,
                draft_rows=drafts,
                held_pages=pool.size - pool.available,
                cached_pages=len(pool.cached),
                queue_reason=plan.queue_reason,
                compute_s=now - started,
                time=now,
                gpus=self.backend.gpus(),
                batch=batch,
                admitted=[job.number for job in plan.admitted],
                plan_s=planned - began + started - drafted,
                draft_s=drafted - planned,
                commit_s=self.clock.now() - now,
            )
        )

    def _start(self, plan: Plan[Job]) -> None:
        for wait in plan.waits:
            self.jobs[wait.job].preemptions += wait.preempted
        self.events += plan.waits
        for job in plan.admitted:
            job.tell_tokens(self._tells_tokens)
            if job.admitted is None:
                job.admitted = self.clock.now() - job.paused_s
                job.cached_tokens = min(job.sequences[0].computed, job.prompt_tokens)
        for source, target in plan.copies:
            if source != target:
                self.backend.copy_page(source, target)
                if self.drafter.model:
                    self.drafter.model.backend.copy_page(source, target)

    def _commit(self, jobs: list[Job], sampled: list[int], logprobs: list[float], now: float) -> int:
        """Returns how many draft tokens were accepted."""
        pool, events = self.scheduler.pool, self.events
        row = accepted = 0
        for job in jobs:
            if job.prefilling:
                first = job.sequences[0]
                events.append(Prefilled(job.number, first.stop, len(first.tokens), job.cached_tokens, now))
            job.absorb(pool, sampled, logprobs, row, now)
            row += job.outputs
            if job.notices:
                accepted += sum(notice.accepted for notice in job.notices if type(notice) is Drafted)
                events += job.notices
                job.notices = ()
            if job.choosing:
                events.append(reports.progress(job, now))
            if job.answer.finish_reason:
                self.scheduler.remove(job)
                self._report(job, now)
        return accepted

    def _interrupt(self, job: Job, reason: FinishReason, error: str | None = None) -> None:
        now = self.clock.now()
        job.paused_s += now - self._paused.pop(job, now)
        if not job.answer.finish_reason:
            job.answer.end(reason, error)
        if job.answer.tokens:
            self.events.append(reports.progress(job, now))
        self._report(job, now)

    def _report(self, job: Job, now: float) -> None:
        result = reports.result(job, self._provenance, now, self.unix_offset)
        del self.jobs[job.number]
        self.events.append(Finished(job.number, result, now))
        self.drafter.finish(job)
