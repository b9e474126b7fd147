"""Spends each step's token budget on the gaps between what sequences know and what they have computed."""

from bisect import insort
from itertools import islice
from typing import Generic

from msgspec import Struct

from treadle.events import Waiting
from treadle.scheduling.pages import Match, PagePool, Sequence
from treadle.scheduling.queue import G, Queue

# How often later jobs may start ahead of one that cannot, and how far back they are looked for.
MOST_OVERTAKES = 8
LOOKAHEAD = 32
# Waiting a step for another job's prefix is worth it from this many tokens.
PREFIX_WORTH_WAITING_FOR = 16


class Plan(Struct, Generic[G]):
    budget: int = 0  # tokens left over
    groups: list[G] = []  # each of their sequences goes from `computed` to `stop`
    admitted: list[G] = []
    copies: list[tuple[int, int]] = []  # pages, to be copied in order before the step
    waits: list[Waiting] = []  # reasons that changed
    queue_reason: str = ""  # for the waiting groups that have none of their own


class Scheduler(Generic[G]):
    """A token of the budget is set aside for each sequence of a running group, so all get work in every step.

    The first of them is preempted only for a higher priority, and every group fits in the pool alone,
    so every step advances.
    """

    def __init__(self, pool: PagePool, *, max_batch: int, step_tokens: int):
        self.pool = pool
        self.running: list[G] = []  # by priority, and then in order of admission
        self.waiting: Queue[G] = Queue()
        self.max_batch = max_batch
        self._step_tokens = step_tokens
        self._set_aside = 0
        self._explained: set[G] = set()  # waiting for reasons of their own

    def add(self, group: G, *, first: bool = False) -> None:
        self.waiting.add(group, first=first)

    def remove(self, group: G) -> None:
        group.reason = ""
        if group in self.waiting:
            self.waiting.remove(group)
            self._explained.discard(group)
            return
        self.running.remove(group)
        self._set_aside -= group.width
        for sequence in group.sequences:
            self.pool.release(sequence)
        group.lost_pages()

    def plan(self) -> Plan[G]:
        plan: Plan[G] = Plan(self._step_tokens - self._set_aside)
        if self.waiting:
            self._rush(next(iter(self.waiting)), plan)
        page_tokens = self.pool.page_tokens
        for group in self.running:  # preemption shortens the list from its far end
            for sequence in group.sequences:
                cramped = sequence.borrowed or len(sequence.tokens) > len(sequence.pages) * page_tokens
                if cramped and not self._make_room(group, sequence, plan):
                    break
            else:
                self._schedule(group, plan)
        if self.waiting:
            self._admit(plan)
        return plan

    def _schedule(self, group: G, plan: Plan[G]) -> None:
        budget = plan.budget + group.width
        left = budget
        for sequence in group.sequences:
            sequence.stop = len(sequence.tokens)
            left -= sequence.stop - sequence.computed
        if left < 0:  # none may finish before the others
            left = budget
            for sequence in group.sequences:
                sequence.stop = min(sequence.stop - 1, sequence.computed + left)
                left -= sequence.stop - sequence.computed
        plan.budget = left
        plan.groups.append(group)

    def _make_room(self, group: G, sequence: Sequence, plan: Plan[G]) -> bool:
        """Preempts the youngest until the sequence can be written. False if that was its own group."""
        while not self.pool.prepare(sequence, plan.copies):
            if self._preempt(f"all {self.pool.size} pages were in use", plan) is group:
                return False
        return True

    def _preempt(self, cause: str, plan: Plan[G]) -> G:
        victim = self.running[-1]
        self.remove(victim)
        self.add(victim, first=True)
        victim.passed_over = MOST_OVERTAKES  # it has been set back once already
        victim.preempted = True
        victim.reason = f"preempted: {cause}"
        self._explained.add(victim)
        plan.budget += victim.width
        plan.waits.append(Waiting(victim.number, victim.reason, preempted=True))
        return victim

    def _rush(self, group: G, plan: Plan[G]) -> None:
        """Starts a group before those of a lower priority get the budget, and in their place if need be."""
        while self.running and self.running[-1].priority < group.priority:
            matches = [self.pool.match(sequence) for sequence in group.sequences]
            if self._why_prefix_is_awaited(group, matches[0]):
                return
            if len(self.running) < self.max_batch and not self._why_no_room(group, matches, plan):
                self._start(group, matches[0], plan)
                return
            self._preempt(f"job {group.number} has a higher priority", plan)

    def _admit(self, plan: Plan[G]) -> None:
        reasons: dict[G, str] = {}
        plan.queue_reason = self._why_none_can_start(plan)
        for group in [] if plan.queue_reason else list(islice(self.waiting, LOOKAHEAD + plan.budget)):
            if reasons and (ahead := next(iter(reasons))).priority > group.priority:
                plan.queue_reason = f"behind job {ahead.number}, which has a higher priority"
                break
            if reason := self._try_to_start(group, plan):
                reasons[group] = reason
            else:
                for overtaken in reasons:
                    overtaken.passed_over += 1
            plan.queue_reason = self._why_none_can_start(plan) or _why_none_may_overtake(reasons)
            if plan.queue_reason:
                break

        for group in sorted(self._explained | reasons.keys(), key=lambda group: group.number):
            reason = reasons.get(group, "")
            if group.preempted:
                reason = f"preempted to make room; {reason or plan.queue_reason}"
            elif reason and group.passed_over:
                reason += f", passed over {group.passed_over}x"
            if reason != group.reason:
                group.reason = reason
                plan.waits.append(Waiting(group.number, reason))
        self._explained = set(reasons)

    def _try_to_start(self, group: G, plan: Plan[G]) -> str:
        """Returns why it cannot, or "" once it has."""
        matches = [self.pool.match(sequence) for sequence in group.sequences]
        reason = self._why_prefix_is_awaited(group, matches[0]) or self._why_no_room(group, matches, plan)
        if not reason:
            self._start(group, matches[0], plan)
            self._schedule(group, plan)
        return reason

    def _start(self, group: G, first_match: Match, plan: Plan[G]) -> None:
        first, *others = group.sequences
        self.pool.attach(first, first_match, plan.copies)
        for sequence in others:  # matched again, since the one before may have evicted its pages
            self.pool.attach(sequence, self.pool.match(sequence), plan.copies)
        self.remove(group)
        insort(self.running, group, key=lambda group: -group.priority)
        self._set_aside += group.width
        plan.budget -= group.width
        plan.admitted.append(group)

    def _why_none_can_start(self, plan: Plan[G]) -> str:
        if len(self.running) >= self.max_batch:
            return f"the batch is full ({self.max_batch} running)"
        if plan.budget > 0:
            return ""
        for group in plan.groups[::-1]:
            if any(len(sequence.tokens) - sequence.computed > 1 for sequence in group.sequences):
                return f"job {group.number}'s prompt is using the step's {self._step_tokens} tokens"
        return f"running jobs use all of the step's {self._step_tokens} tokens"

    def _why_prefix_is_awaited(self, group: G, match: Match) -> str:
        sequence, shared = group.sequences[0], match.tokens + PREFIX_WORTH_WAITING_FOR
        if shared > sequence.reusable():
            return ""
        prefix = sequence.tokens[:shared]
        for other in self.running:
            theirs = other.sequences[0]
            if (
                theirs.computed < min(shared, len(theirs.tokens) - 1)
                and theirs.root == sequence.root
                and theirs.tokens[:shared] == prefix
            ):
                return f"job {other.number} is computing their shared prefix"
        return ""

    def _why_no_room(self, group: G, matches: list[Match], plan: Plan[G]) -> str:
        free = min(plan.budget, self._step_tokens - self._set_aside)
        if group.width > free:
            return f"needs {group.width} of the step's {self._step_tokens} tokens, {free} free"
        if (needed := sum(map(self.pool.pages_needed, group.sequences, matches))) > self.pool.available:
            return f"needs {needed} page{'s' * (needed > 1)}, {self.pool.available} free"
        return ""


def _why_none_may_overtake(stuck: dict[G, str]) -> str:
    for group in stuck:
        if group.passed_over >= MOST_OVERTAKES or len(stuck) >= LOOKAHEAD:
            return f"behind job {group.number}, which must start first"
    return ""
