"""Guesses from a smaller model, whose cache has the same page numbers."""

import math
from array import array
from time import perf_counter

from msgspec.structs import replace

from treadle.backends.batch import Backend, Span, Steering
from treadle.backends.program import Program
from treadle.decoding.drafting.costs import LEARNING_RATE, Market, StepCost
from treadle.decoding.job import Job
from treadle.decoding.samplers import Samplers
from treadle.scheduling.pages import PagePool, Sequence

LONGEST_DRAFT = 16
# How often a guess is right, by how sure of it the draft model is, until the job's own record says otherwise.
PRIOR_CHANCES = (0.25, 0.35, 0.47, 0.57, 0.67, 0.77, 0.85, 0.96)
PRIOR_CHANCE = 0.7
# A job that is not drafted for learns nothing, so its record fades and it is tried again.
FADING = 0.01


class Record:
    """How well the draft model guesses one job."""

    def __init__(self, job: Job, samplers: Samplers):
        # With the job's own sampler and seed, the two models' draws tend to agree.
        request = replace(job.request, logprobs=True, top_logprobs=0, prompt_logprobs=False)
        self.sampler = samplers.make(request, prompt_tokens=job.prompt_tokens, stop_tokens=job.stop_tokens)
        self.chance = PRIOR_CHANCE  # of the next guess, before it is made
        self._chances = list(PRIOR_CHANCES)
        self._levels: list[int] = []  # of the last draft's tokens
        self._accepted = job.accepted_draft_tokens

    def weigh(self, logprob: float) -> float:
        self._levels.append(min(int(math.exp(logprob) * len(PRIOR_CHANCES)), len(PRIOR_CHANCES) - 1))
        return self._chances[self._levels[-1]]

    def withdraw(self) -> None:
        self.chance += LEARNING_RATE * (self._chances[self._levels.pop()] - self.chance)

    def learn(self, job: Job) -> None:
        accepted, self._accepted = job.accepted_draft_tokens - self._accepted, job.accepted_draft_tokens
        for place, level in enumerate(self._levels[: accepted + 1]):
            self._chances[level] += LEARNING_RATE * ((place < accepted) - self._chances[level])
            self.chance += LEARNING_RATE * ((place < accepted) - self.chance)
        if not self._levels:
            self.chance += FADING * (PRIOR_CHANCE - self.chance)
        self._levels.clear()


class DraftModel:
    """It computes a job's tokens only when it is about to guess for that job."""

    def __init__(self, backend: Backend, program: Program, samplers: Samplers, *, step_tokens: int):
        self.backend = backend
        self._samplers = samplers
        self._context_tokens = program.context_tokens
        self._step_tokens = step_tokens
        self._cost = StepCost.warm_up(backend, program, samplers.vocabulary)
        self._records: dict[Job, Record] = {}

    def forget(self, job: Job) -> None:
        self._records.pop(job, None)

    def draft(self, jobs: list[Job], pool: PagePool, market: Market) -> None:
        """Adds a token to each hopeful job's draft, for as long as a pass promises more than it costs."""
        for job in jobs:
            if job not in self._records:
                self._records[job] = Record(job, self._samplers)
            self._records[job].learn(job)
        chances = {job: 1.0 for job in jobs if not job.draft}  # that the draft so far is kept
        while hopeful := self._hopeful(chances, pool, market):
            spans = self._next_spans(hopeful) if hopeful[0].draft else self._catching_up(hopeful, pool)
            started = perf_counter()
            guesses = zip(*self.backend.sample(list(spans.values())), strict=True)
            if hopeful[0].draft:
                self._cost.observe(jobs=len(spans), drafts=0, seconds=perf_counter() - started)
            before, chances = chances, {}
            for job, (token, logprob) in zip(
                (job for job in spans if spans[job].outputs), guesses, strict=True
            ):
                if token < 0 or token in job.stop_tokens:
                    continue
                chance = before[job] * self._records[job].weigh(logprob)
                if chance < market.price():
                    self._records[job].withdraw()
                    continue
                job.draft.append(token)
                job.draft_source = "model"
                market.sell(1)
                chances[job] = chance

    def _hopeful(self, chances: dict[Job, float], pool: PagePool, market: Market) -> list[Job]:
        price, per_s = market.price(), market.tokens_per_s
        own_row = per_s * (self._cost.seconds(len(chances) + 1, 0) - self._cost.seconds(len(chances), 0))
        gains: dict[Job, float] = {}
        for job, chance in chances.items():
            sequence, count = job.sequences[0], len(job.draft) + 1
            gain = chance * self._records[job].chance - price
            if (
                gain > own_row
                and len(gains) < market.left
                and count <= min(job.draft_room, LONGEST_DRAFT, self._context_tokens - sequence.stop)
                and pool.grow(sequence, sequence.stop + count)
            ):
                gains[job] = gain
        return list(gains) if sum(gains.values()) > per_s * self._cost.seconds(len(gains), 0) else []

    def _catching_up(self, jobs: list[Job], pool: PagePool) -> dict[Job, Span]:
        """A job that is far behind takes several steps over it. Only one computes a shared page."""
        spans: dict[Job, Span] = {}
        size, budget, claimed = pool.page_tokens, self._step_tokens, set()
        for job, start in [(job, _first_missing(job.sequences[0], pool)) for job in jobs]:
            sequence = job.sequences[0]
            stop = min(sequence.stop, start + budget)
            if stop > start and sequence.pages[start // size] not in claimed:
                claimed.add(sequence.pages[start // size])
                spans[job] = self._span(job, sequence.tokens, start, stop)
                budget -= stop - start
                for number in range(start // size, pool.pages_for(stop)):
                    page = sequence.pages[number]
                    pool.drafted[page] = max(pool.drafted[page], min(stop - number * size, size))
        return spans

    def _next_spans(self, jobs: list[Job]) -> dict[Job, Span]:
        texts = {job: job.sequences[0].tokens + array("i", job.draft) for job in jobs}
        return {job: self._span(job, tokens, len(tokens) - 1, len(tokens)) for job, tokens in texts.items()}

    def _span(self, job: Job, tokens: "array[int]", start: int, stop: int) -> Span:
        steering = Steering(discarded=job.discarded) if job.discarded else None
        sampler, pages = self._records[job].sampler, job.sequences[0].pages
        return Span(tokens, start, stop, (), pages, int(stop == len(tokens)), sampler, steering)


def _first_missing(sequence: Sequence, pool: PagePool) -> int:
    size = pool.page_tokens
    for number, page in enumerate(sequence.pages):
        if pool.drafted[page] < size:
            return min(number * size + pool.drafted[page], sequence.computed)
    return sequence.computed
