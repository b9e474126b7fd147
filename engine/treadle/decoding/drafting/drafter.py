"""Chooses each step's drafts: what a grammar forces, then n-grams, then a draft model's guesses."""

from collections import Counter
from time import perf_counter

from treadle.decoding.drafting.costs import Market, StepCost
from treadle.decoding.drafting.model import DraftModel
from treadle.decoding.drafting.ngrams import LONGEST_REPEAT, Guesser, Library
from treadle.decoding.job import Job
from treadle.events import DraftSource
from treadle.scheduling.pages import PagePool

# Above this, so few guesses pay that looking for them costs more than they gain.
HOPELESS_PRICE = 0.85
# An n-gram that is this likely is better than a draft model's guess.
BETTER_THAN_A_MODEL = 0.8


class Drafter:
    def __init__(self, cost: StepCost, model: DraftModel | None):
        self.model = model
        self.enabled = True
        self._cost = cost
        self._library = Library()
        self._guessers: dict[Job, Guesser] = {}
        self._drafting_s = 0.0

    def propose(self, decoding: list[Job], pool: PagePool, *, rows: int, budget: int) -> None:
        """Sets the drafts of jobs in a step that has `rows` already."""
        market = Market(self._cost, decoding=len(decoding), rows=rows, budget=budget)
        jobs = [job for job in decoding if job.width == 1]
        for job in jobs:
            if job.answer.grammar and (forced := job.answer.grammar.forced()):
                market.sell(give_draft(job, forced[: min(job.draft_room, market.left)], pool, "grammar"))
        self._drafting_s = 0.0
        if market.price() <= HOPELESS_PRICE:
            self._guess([job for job in jobs if not job.draft], pool, market)
            if self.model:
                started = perf_counter()
                self.model.draft(jobs, pool, market)
                self._drafting_s = perf_counter() - started
        if market.sold:
            cost = self._cost
            added = cost.seconds(rows, market.sold) - cost.seconds(rows, 0) + self._drafting_s
            rates = cost.seconds(len(decoding), 0) / len(decoding), added / market.sold
            for job in jobs:
                job.draft_rates = rates

    def observe(self, *, rows: int, drafts: int, accepted: int, seconds: float) -> None:
        self._cost.observe(
            jobs=rows, drafts=drafts, accepted=accepted, seconds=seconds, drafting_s=self._drafting_s
        )

    def finish(self, job: Job) -> None:
        self._guessers.pop(job, None)
        if self.model:
            self.model.forget(job)
        if self.enabled and job.answer.tokens:
            self._library.add(job.prompt[-LONGEST_REPEAT:] + job.answer.tokens)

    def clear(self) -> None:
        self._library, self._guessers = Library(), {}

    def _guess(self, jobs: list[Job], pool: PagePool, market: Market) -> None:
        """Adds the likeliest rows, for as long as each promises more than its price."""
        floor, offers = market.price(), list[tuple[float, Job]]()
        for job in jobs:
            guesser = self._guessers.get(job) or self._guessers.setdefault(job, Guesser(self._library))
            chances = guesser.chances(job.sequences[0].tokens, floor, job.draft_room)
            if chances and (not self.model or chances[0] > BETTER_THAN_A_MODEL):
                offers += [(chance, job) for chance in chances]
        counts = Counter[Job]()
        for chance, job in sorted(offers, key=lambda offer: -offer[0])[: market.left]:
            if chance < market.price():
                break
            counts[job] += 1
            market.sell(1)
        for job, count in counts.items():
            market.sell(give_draft(job, self._guessers[job].draft(count), pool, "ngram") - count)


def give_draft(job: Job, draft: list[int], pool: PagePool, source: DraftSource) -> int:
    """Returns how many rows that added."""
    sequence = job.sequences[0]
    if pool.grow(sequence, sequence.stop + len(draft)):
        job.draft, job.draft_source = draft, source
    return len(job.draft)
