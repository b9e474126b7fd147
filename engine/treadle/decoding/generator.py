"""The step: plan, draft, run one batch, commit, and say what happened."""

import time
from array import array
from time import perf_counter

from treadle.backends.batch import PAGE_TOKENS, Backend, Span
from treadle.decoding.drafts import StepCost, choose_drafts
from treadle.decoding.job import Job
from treadle.events import Event, Finished, FinishReason, Generated, Prefilled, Provenance, Stepped
from treadle.options import Options
from treadle.scheduling.pages import PagePool
from treadle.scheduling.scheduler import Plan, Scheduler

# Enough rows for arithmetic, not memory, to set a step's time.
ARITHMETIC_ROWS = 24
WARM_UP_ROUNDS = 3


class Generator:
    def __init__(self, backend: Backend, provenance: Provenance, pages: int, options: Options):
        self.jobs: dict[int, Job] = {}
        self.events: list[Event] = []  # since the engine last took them
        self.unix_offset = time.time() - perf_counter()
        self.backend = backend
        self._provenance = provenance
        self._options = options
        self.scheduler = self._new_scheduler(pages)
        self._steps = 0
        self._cost = self._warm_up()

    def add(self, job: Job) -> None:
        self.jobs[job.sequence.job] = job
        self.scheduler.add(job.sequence)

    def cancel(self, number: int) -> None:
        if job := self.jobs.get(number):
            self.scheduler.remove(job.sequence)
            self._interrupt(job, "cancelled")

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
        plan = self.scheduler.plan()
        self._start(plan)
        jobs = [self.jobs[sequence.job] for sequence in plan.sequences]
        decoding = [job for job in jobs if not job.prefilling]
        rows = self._options.step_tokens - plan.budget
        drafts = self._draft(decoding, rows, plan.budget) if decoding and self._options.draft == "auto" else 0
        spans = []
        for job in jobs:
            sequence, draft = job.sequence, job.draft
            tokens, stop = sequence.tokens, sequence.stop
            outputs = 1 + len(draft) if stop == len(tokens) else 0
            spans.append(Span(tokens, sequence.computed, stop, draft, sequence.pages, outputs, job.sampler))

        started = perf_counter()
        sampled, logprobs = self.backend.sample(spans)
        now = perf_counter()

        row = accepted = 0
        for job, span in zip(jobs, spans, strict=True):
            if job.prefilling:
                self.events.append(
                    Prefilled(job.sequence.job, span.stop, len(span.tokens), job.cached_tokens, now)
                )
                job.prefilling = not span.outputs
            if span.outputs:
                accepted += self._commit(job, sampled, logprobs, row, now)
                row += span.outputs
            else:
                self.scheduler.advance(job.sequence, span.stop)

        if len(decoding) == rows:
            self._cost.observe(jobs=rows, drafts=drafts, accepted=accepted, seconds=now - started)
        self._steps += 1
        pool = self.scheduler.pool
        held, cached, prefill = pool.size - pool.available, len(pool.cached), rows - len(decoding)
        self.events.append(
            Stepped(
                self._steps,
                prefill,
                len(decoding),
                drafts,
                held,
                cached,
                plan.queue_reason,
                now - started,
                now,
                self.backend.gpus(),
            )
        )

    def _start(self, plan: Plan) -> None:
        for wait in plan.waits:
            if wait.preempted:
                self.jobs[wait.job].preemptions += 1
                self.jobs[wait.job].prefilling = True
        self.events += plan.waits
        for sequence in plan.admitted:
            job = self.jobs[sequence.job]
            if job.admitted is None:
                job.admitted, job.cached_tokens = perf_counter(), sequence.computed
        for source, target in plan.copies:
            self.backend.copy_page(source, target)

    def _draft(self, jobs: list[Job], rows: int, budget: int) -> int:
        """Sets the jobs' drafts, and returns how many rows they add."""
        room = ((job.guesser, job.request.max_new_tokens - job.new_tokens - 1) for job in jobs)
        counts = choose_drafts(room, self._cost, decoding=len(jobs), rows=rows, budget=budget)
        added = 0
        for job in jobs if counts else ():
            count = counts.get(job.guesser)
            if count and self.scheduler.pool.grow(job.sequence, job.sequence.stop + count):
                job.draft = job.guesser.draft(count)
                added += count
        return added

    def _commit(self, job: Job, sampled: list[int], logprobs: list[float], row: int, now: float) -> int:
        """Returns how many draft tokens were kept."""
        sequence, accepted = job.sequence, 0
        text = job.commit(sampled[row], logprobs[row], now)
        if job.draft:
            job.draft_steps += 1
            job.draft_tokens += len(job.draft)
            for guess in job.draft:
                if job.finish_reason or guess != sampled[row]:
                    break
                accepted += 1
                row += 1
                text += job.commit(sampled[row], logprobs[row], now)
            job.accepted_draft_tokens += accepted
            job.draft = []
        self.scheduler.advance(sequence, sequence.stop + accepted)
        self.events.append(
            Generated(sequence.job, text, job.new_tokens, job.draft_tokens, job.accepted_draft_tokens, now)
        )
        if job.finish_reason:
            self.scheduler.remove(sequence)
            self._report(job, now)
        return accepted

    def _interrupt(self, job: Job, reason: FinishReason, error: str | None = None) -> None:
        now = perf_counter()
        if not job.finish_reason and (text := job.end(reason, error)):
            self.events.append(
                Generated(
                    job.sequence.job, text, job.new_tokens, job.draft_tokens, job.accepted_draft_tokens, now
                )
            )
        self._report(job, now)

    def _report(self, job: Job, now: float) -> None:
        result = job.result(self._provenance, now, self.unix_offset)
        del self.jobs[job.sequence.job]
        self.events.append(Finished(job.sequence.job, result, now))

    def _new_scheduler(self, pages: int) -> Scheduler:
        options = self._options
        return Scheduler(
            PagePool(pages, PAGE_TOKENS), max_batch=options.max_batch, step_tokens=options.step_tokens
        )

    def _warm_up(self) -> StepCost:
        """Brings the weights into memory and the threads up to speed, and measures what a row costs."""

        def seconds(rows: int) -> float:
            started = perf_counter()
            self.backend.logits([Span(array("i", [0] * rows), 0, rows, (), array("i", [0]), rows, None)])
            return perf_counter() - started

        rounds = [(seconds(1), seconds(ARITHMETIC_ROWS)) for _ in range(WARM_UP_ROUNDS)]
        one_row, many_rows = map(min, zip(*rounds, strict=True))
        return StepCost(one_row, many_rows / ARITHMETIC_ROWS)
