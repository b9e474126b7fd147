"""The scheduler on a model of the cache, in which each slot holds the prefix that was computed into it."""

import random
from collections import Counter

import pytest

from stepping import audit_pages
from treadle.scheduling.pages import PagePool, Sequence
from treadle.scheduling.queue import Group
from treadle.scheduling.scheduler import MOST_OVERTAKES, Scheduler


class Simulation:
    def __init__(self, pages, page_tokens=4, max_batch=8, step_tokens=64, seed=0, restless=False):
        """`restless` jobs fork their sequences and take tokens back."""
        self.pool = PagePool(pages, page_tokens)
        self.scheduler = Scheduler(self.pool, max_batch=max_batch, step_tokens=step_tokens)
        self.random, self.restless = random.Random(seed), restless
        self.limits = max_batch, step_tokens
        self.memory = [[None] * page_tokens for _ in range(pages)]
        self.live, self.lengths, self.reasons = {}, {}, {}
        self.started, self.ended, self.counts = [], [], Counter()

    def submit(self, tokens, new_tokens, root="", **settings):
        group = Group(len(self.lengths) + 1, [Sequence(tokens, root)], **settings)
        self.live[group.number], self.lengths[group.number] = group, len(tokens) + new_tokens
        self.scheduler.add(group)
        return group.number

    def end(self, job):
        self.scheduler.remove(self.live.pop(job))
        self.ended.append(job)
        self.audit()

    def step(self):
        plan = self.scheduler.plan()
        work = [sum(each.stop - each.computed for each in group.sequences) for group in plan.groups]
        assert set(plan.groups) == set(self.scheduler.running) and 0 < len(plan.groups) <= self.limits[0]
        assert min(work) > 0 and sum(work) == self.limits[1] - plan.budget <= self.limits[1]
        self.started += [group.number for group in plan.admitted]
        self.counts.update(
            rows=sum(work), copies=len(plan.copies), preemptions=sum(w.preempted for w in plan.waits)
        )
        self.reasons |= {wait.job: wait.reason for wait in plan.waits}
        assert all(self.reasons.get(group.number) or plan.queue_reason for group in self.scheduler.waiting)
        self.reasons |= {group.number: "" for group in plan.groups}
        for source, target in plan.copies:
            self.memory[target] = list(self.memory[source])
        for group in plan.groups:
            [sampling] = {each.stop == len(each.tokens) for each in group.sequences}
            for sequence in group.sequences:
                self.compute(sequence, sampling, self.lengths[group.number], group.width)
        for group in plan.groups:
            if len(group.sequences[0].tokens) == self.lengths[group.number]:
                self.end(group.number)
            elif self.restless and group.sequences[0].computed == len(group.sequences[0].tokens) - 1:
                self.stir(group)
        self.audit()
        return plan

    def compute(self, sequence, sampling, length, width):
        size, stop, tokens = self.pool.page_tokens, sequence.stop, sequence.tokens
        drafted = self.random.randrange(min(4, length - stop)) if sampling and width == 1 else 0
        if not self.pool.grow(sequence, stop + drafted):
            drafted = 0
        kept = self.random.randint(0, drafted)
        tokens.extend(sum(tokens[-3:]) % 2 for _ in range(kept + sampling))
        for position in range(sequence.computed, stop + drafted):
            page = sequence.pages[position // size]
            assert self.pool.holders[page] == 1, "a shared page is never written"
            self.memory[page][position % size] = (
                (sequence.root, tokens[: position + 1]) if position < stop + kept else "rejected"
            )
        self.pool.advance(sequence, stop + kept)

    def stir(self, group):
        first = group.sequences[0]
        if group.width > 1:
            old = group.sequences
            group.sequences = [self.pool.fork(self.random.choice(old)) for _ in range(group.width)]
            for sequence in old:
                self.pool.shrink(sequence, 0)
            for sequence in group.sequences:
                sequence.tokens[-1] = self.random.randrange(2)
            self.counts["forks"] += 1
        elif self.random.random() < 0.1:
            del first.tokens[max(len(first.tokens) - self.random.randint(1, 6), 1) :]
            first.tokens[-1] ^= 1
            self.pool.truncate(first, len(first.tokens) - 1)
            self.counts["rewinds"] += 1

    def audit(self):
        pool, size = self.pool, self.pool.page_tokens
        sequences = [sequence for group in self.live.values() for sequence in group.sequences]
        audit_pages(pool, sequences)
        for sequence in sequences:
            for position in range(sequence.computed):
                slot = self.memory[sequence.pages[position // size]][position % size]
                assert slot == (sequence.root, sequence.tokens[: position + 1])

    def drain(self):
        for _ in range(sum(self.lengths.values()) * 4):
            if self.live:
                self.step()
        assert sorted(self.ended) == sorted(self.lengths)
        assert self.pool.available == self.pool.size
        self.pool.forget()
        assert len(self.pool.free) == self.pool.size
        self.audit()


@pytest.mark.parametrize("restless", [False, True])
def test_random_submits_and_cancels_in_a_tiny_pool(restless):
    totals = Counter()
    for seed in range(150):
        rng = random.Random(seed)
        pages, step_tokens = rng.randint(2, 14), rng.choice([1, 3, 8, 40])
        run = Simulation(
            pages, max_batch=rng.randint(1, 8), step_tokens=step_tokens, seed=seed, restless=restless
        )
        stems = [[rng.randrange(2) for _ in range(60)] for _ in range(2)]
        for _ in range(80):
            action = rng.random()
            if action < 0.3:
                settings = {}
                if restless:
                    width = min(rng.choice([1, 1, 2, 3]), pages, step_tokens)
                    settings = {
                        "width": width,
                        "priority": rng.randrange(3),
                        "root": rng.choice(["", "", "a"]),
                    }
                room = pages // settings.get("width", 1) * 4
                length = rng.randint(1, room - 1)
                shared = rng.randint(0, length)
                tokens = rng.choice(stems)[:shared] + [rng.randrange(3) for _ in range(length - shared)]
                run.submit(tokens, rng.randint(1, room - length), **settings)
            elif run.live and action < 0.38:
                run.end(rng.choice(list(run.live)))
            elif run.live:
                run.step()
        run.drain()
        totals += run.counts
    assert totals["preemptions"] > 100 and totals["copies"] > 100
    assert (totals["forks"] > 100 and totals["rewinds"] > 100) == restless


def test_a_higher_priority_starts_at_once_and_in_place_of_a_lower_one():
    run = Simulation(100, max_batch=2, step_tokens=16)
    run.submit([1], 9)
    run.submit([2] * 100, 9)
    waiting = run.submit([3], 9)
    run.step()
    urgent = run.submit([4] * 8, 9, priority=1)
    plan = run.step()
    assert plan.groups[0].number == urgent and plan.groups[0].sequences[0].stop == 8
    assert plan.waits[0].reason == f"preempted: job {urgent} has a higher priority"
    run.drain()
    assert run.started == [1, 2, urgent, 2, waiting]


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
