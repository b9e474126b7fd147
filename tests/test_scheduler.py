"""The scheduler on a model of the cache, in which each slot holds the prefix that was computed into it."""

import random
from collections import Counter

import pytest

from treadle.scheduling.pages import PagePool, Sequence
from treadle.scheduling.scheduler import MOST_OVERTAKES, Scheduler


class Simulation:
    def __init__(self, pages, page_tokens=4, max_batch=8, step_tokens=64, seed=0):
        self.pool = PagePool(pages, page_tokens)
        self.scheduler = Scheduler(self.pool, max_batch=max_batch, step_tokens=step_tokens)
        self.random = random.Random(seed)
        self.limits = max_batch, step_tokens
        self.memory = [[None] * page_tokens for _ in range(pages)]
        self.live, self.lengths, self.reasons = {}, {}, {}
        self.started, self.ended, self.counts = [], [], Counter()

    def submit(self, tokens, new_tokens):
        sequence = Sequence(len(self.lengths) + 1, tokens)
        self.live[sequence.job], self.lengths[sequence.job] = sequence, len(tokens) + new_tokens
        self.scheduler.add(sequence)
        return sequence.job

    def end(self, job):
        self.scheduler.remove(self.live.pop(job))
        self.ended.append(job)
        self.audit()

    def step(self):
        plan = self.scheduler.plan()
        rows = sum(sequence.stop - sequence.computed for sequence in plan.sequences)
        assert plan.sequences == self.scheduler.running and 0 < len(plan.sequences) <= self.limits[0]
        assert (
            all(sequence.stop > sequence.computed for sequence in plan.sequences) and rows <= self.limits[1]
        )
        self.started += [sequence.job for sequence in plan.admitted]
        self.counts.update(
            rows=rows, copies=len(plan.copies), preemptions=sum(w.preempted for w in plan.waits)
        )
        self.reasons |= {wait.job: wait.reason for wait in plan.waits}
        assert all(self.reasons.get(sequence.job) or plan.queue_reason for sequence in self.scheduler.waiting)
        self.reasons |= {sequence.job: "" for sequence in plan.admitted}
        for source, target in plan.copies:
            self.memory[target] = list(self.memory[source])
        for sequence in plan.sequences:
            self.compute(sequence)
        for sequence in plan.sequences:
            if len(sequence.tokens) == self.lengths[sequence.job]:
                self.end(sequence.job)
        self.audit()
        return plan

    def compute(self, sequence):
        size, stop, tokens = self.pool.page_tokens, sequence.stop, sequence.tokens
        sampling = stop == len(tokens)
        drafted = self.random.randrange(min(4, self.lengths[sequence.job] - stop)) if sampling else 0
        if not self.pool.grow(sequence, stop + drafted):
            drafted = 0
        kept = self.random.randint(0, drafted)
        tokens.extend(sum(tokens[-3:]) % 2 for _ in range(kept + sampling))
        for position in range(sequence.computed, stop + drafted):
            page = sequence.pages[position // size]
            assert self.pool.holders[page] == 1, "a shared page is never written"
            self.memory[page][position % size] = (
                tokens[: position + 1] if position < stop + kept else "rejected"
            )
        self.scheduler.advance(sequence, stop + kept)

    def audit(self):
        pool, size = self.pool, self.pool.page_tokens
        held = Counter(page for sequence in self.live.values() for page in sequence.pages)
        assert sorted([*pool.free, *pool.cached, *held]) == list(range(pool.size))
        assert pool.holders == [held[page] for page in range(pool.size)]
        assert all(page in pool.index for page in pool.cached) and not any(
            page in pool.index for page in pool.free
        )
        for sequence in self.live.values():
            for position in range(sequence.computed):
                slot = self.memory[sequence.pages[position // size]][position % size]
                assert slot == sequence.tokens[: position + 1]

    def drain(self):
        for _ in range(sum(self.lengths.values()) * 2):
            if self.live:
                self.step()
        assert sorted(self.ended) == sorted(self.lengths)
        assert self.pool.available == self.pool.size


def test_random_submits_and_cancels_in_a_tiny_pool():
    totals = Counter()
    for seed in range(150):
        rng = random.Random(seed)
        pages = rng.randint(2, 14)
        run = Simulation(pages, max_batch=rng.randint(1, 8), step_tokens=rng.choice([1, 3, 8, 40]), seed=seed)
        stems = [[rng.randrange(2) for _ in range(60)] for _ in range(2)]
        for _ in range(80):
            action = rng.random()
            if action < 0.3:
                length = rng.randint(1, pages * 4 - 1)
                shared = rng.randint(0, length)
                tokens = rng.choice(stems)[:shared] + [rng.randrange(3) for _ in range(length - shared)]
                run.submit(tokens, rng.randint(1, pages * 4 - length))
            elif run.live and action < 0.38:
                run.end(rng.choice(list(run.live)))
            elif run.live:
                run.step()
        run.drain()
        totals += run.counts
    assert totals["preemptions"] > 100 and totals["copies"] > 100


def test_jobs_that_arrive_together_compute_their_prefix_once():
    run = Simulation(100, step_tokens=32)
    for number in range(5):
        run.submit([7] * 50 + [number], 1)
    assert run.step().queue_reason == "job 1's prompt is using the step's 32 tokens"
    run.step()
    assert run.reasons[5] == "job 1 is computing their shared prefix"
    run.drain()
    assert run.counts["rows"] == 50 + 5


def test_small_jobs_overtake_a_large_one_only_so_often():
    run = Simulation(16)
    run.submit([1] * 32, 20)
    large = run.submit([2] * 48, 2)
    for number in range(30):
        run.submit([3 + number], 1)
    run.step()
    assert run.reasons[large].startswith("needs 12 pages, 8 free, passed over")
    while large not in run.started:
        plan = run.step()
        if len(run.started) == 1 + MOST_OVERTAKES:
            assert plan.queue_reason == f"behind job {large}, which must start first"
    assert run.started.index(large) == 1 + MOST_OVERTAKES
    run.drain()


def test_a_full_batch_is_the_reason_for_the_whole_queue():
    run = Simulation(100, max_batch=2)
    for number in range(50):
        run.submit([number], 9)
    plan = run.step()
    assert (plan.queue_reason, plan.waits) == ("the batch is full (2 running)", [])


@pytest.mark.parametrize("seed", range(5))
def test_the_youngest_is_preempted_and_told_why(seed):
    run = Simulation(6, seed=seed)
    for number in range(2):
        run.submit([number + 5] * 7, 17)
    while not (waits := [wait for wait in run.step().waits if wait.preempted]):
        pass
    assert [(wait.job, wait.reason) for wait in waits] == [(2, "preempted: all 6 pages were in use")]
    assert run.reasons[2].startswith("preempted")
    run.drain()
    assert run.ended == [1, 2]
