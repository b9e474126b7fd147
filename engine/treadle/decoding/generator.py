"""The step: plan, draft, run one batch, commit, and say what happened."""

import time
from time import perf_counter

from treadle.backends.batch import PAGE_TOKENS, Backend, Span
from treadle.decoding.drafting.drafter import Drafter
from treadle.decoding.job import Job
from treadle.events import Event, Finished, FinishReason, Generated, Prefilled, Provenance, Stepped, Waiting
from treadle.options import Options
from treadle.scheduling.pages import PagePool
from treadle.scheduling.scheduler import Plan, Scheduler


class Generator:
    def __init__(
        self, backend: Backend, drafter: Drafter | None, provenance: Provenance, pages: int, options: Options
    ):
        self.jobs: dict[int, Job] = {}
        self.events: list[Event] = []  # since the engine last took them
        self.unix_offset = time.time() - perf_counter()
        self.backend = backend
        self._drafter = drafter
        self._provenance = provenance
        self._options = options
        self.scheduler = self._new_scheduler(pages)
        self._paused: dict[Job, float] = {}  # since when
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
            self._paused[job] = perf_counter()
            self.events.append(Waiting(number, "paused", paused=True))

    def resume(self, number: int) -> None:
        if (job := self.jobs.get(number)) and job in self._paused:
            job.paused_s += perf_counter() - self._paused.pop(job)
            self.scheduler.add(job, first=job.admitted is not None)
            self.events.append(Waiting(number, ""))

    def clear_cache(self) -> None:
        self.scheduler.pool.forget()
        if self._drafter:
            self._drafter.clear()

    def step(self) -> None:
        try:
            self._step()
        except BaseException as error:
            # The step may have stopped anywhere, so no page can be trusted.
            self.scheduler = self._new_scheduler(self.scheduler.pool.size)
            for job in list(self.jobs.values()):
                self._interrupt(job, "error", f"the engine stopped: {error!r}")
            raise

    def _step(self) -> None:
        plan, pool = self.scheduler.plan(), self.scheduler.pool
        self._start(plan)
        rows = self._options.step_tokens - plan.budget
        decoding = [job for job in plan.groups if not job.prefilling]
        if decoding and self._drafter:
            self._drafter.propose(decoding, pool, rows=rows, budget=plan.budget)
        spans: list[Span] = []
        for job in plan.groups:
            spans += job.spans()
        decodes = drafts = accepted = 0
        for job in decoding:
            decodes += len(job.sequences)
            if job.draft:
                drafts += len(job.draft)
                accepted -= job.accepted_draft_tokens
        drafted = [job for job in decoding if job.draft] if drafts else []

        started = perf_counter()
        sampled, logprobs = self.backend.sample(spans)
        now = perf_counter()

        row = 0
        for job in plan.groups:
            if job.prefilling:
                first = job.sequences[0]
                self.events.append(
                    Prefilled(job.number, first.stop, len(first.tokens), job.cached_tokens, now)
                )
            job.absorb(pool, sampled, logprobs, row, now)
            row += job.outputs
            if job.choosing:
                self._tell_progress(job, now)
            if job.answer.finish_reason:
                self.scheduler.remove(job)
                self._report(job, now)

        if self._drafter and decodes == rows:
            accepted += sum(job.accepted_draft_tokens for job in drafted)
            self._drafter.observe(rows=rows, drafts=drafts, accepted=accepted, seconds=now - started)
        self._steps += 1
        self.events.append(
            Stepped(
                step=self._steps,
                prefill_rows=rows - decodes,
                decode_rows=decodes,
                draft_rows=drafts,
                held_pages=pool.size - pool.available,
                cached_pages=len(pool.cached),
                queue_reason=plan.queue_reason,
                compute_s=now - started,
                time=now,
                gpus=self.backend.gpus(),
            )
        )

    def _start(self, plan: Plan[Job]) -> None:
        for wait in plan.waits:
            self.jobs[wait.job].preemptions += wait.preempted
        self.events += plan.waits
        for job in plan.admitted:
            if job.admitted is None:
                job.admitted, job.cached_tokens = perf_counter() - job.paused_s, job.sequences[0].computed
        for source, target in plan.copies:
            if source != target:
                self.backend.copy_page(source, target)
                if self._drafter and self._drafter.model:
                    self._drafter.model.backend.copy_page(source, target)

    def _tell_progress(self, job: Job, now: float) -> None:
        text = job.take_text()
        self.events.append(
            Generated(job.number, text, job.new_tokens, job.draft_tokens, job.accepted_draft_tokens, now)
        )

    def _interrupt(self, job: Job, reason: FinishReason, error: str | None = None) -> None:
        now = perf_counter()
        job.paused_s += now - self._paused.pop(job, now)
        if not job.answer.finish_reason:
            job.answer.end(reason, error)
        if job.answer.tokens:
            self._tell_progress(job, now)
        self._report(job, now)

    def _report(self, job: Job, now: float) -> None:
        result = job.result(self._provenance, now, self.unix_offset)
        del self.jobs[job.number]
        self.events.append(Finished(job.number, result, now))
        if self._drafter:
            self._drafter.finish(job)

    def _new_scheduler(self, pages: int) -> Scheduler[Job]:
        options = self._options
        return Scheduler(
            PagePool(pages, PAGE_TOKENS), max_batch=options.max_batch, step_tokens=options.step_tokens
        )
