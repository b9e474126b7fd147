"""Spends each step's token budget on the gaps between what sequences know and what they have computed."""

from collections import OrderedDict
from itertools import islice

from msgspec import Struct

from treadle.events import Waiting
from treadle.scheduling.pages import PagePool, Sequence

# How often later jobs may start ahead of one that cannot, and how far back they are looked for.
MOST_OVERTAKES = 8
LOOKAHEAD = 32
# Waiting a step for another job's prefix is worth it from this many tokens.
PREFIX_WORTH_WAITING_FOR = 16


class Plan(Struct):
    budget: int  # tokens left over
    sequences: list[Sequence] = []  # each goes from `computed` to `stop`
    admitted: list[Sequence] = []
    copies: list[tuple[int, int]] = []  # pages, to be copied in order before the step
    waits: list[Waiting] = []  # reasons that changed
    queue_reason: str = ""  # for the waiting sequences that have none of their own


class Scheduler:
    """A sequence starts only with budget left over, so all that run get work in every step.

    The first of them is never preempted, and every sequence fits in the pool alone, so every step advances.
    """

    def __init__(self, pool: PagePool, *, max_batch: int, step_tokens: int):
        self.pool = pool
        self.running: list[Sequence] = []  # in order of admission
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._max_batch = max_batch
        self._step_tokens = step_tokens
        self._explained: set[Sequence] = set()  # waiting for reasons of their own

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
            self._explained.discard(sequence)
        else:
            self.running.remove(sequence)
            self.pool.release(sequence)

    def plan(self) -> Plan:
        plan = Plan(self._step_tokens)
        page_tokens = self.pool.page_tokens
        for sequence in self.running:  # preemption shortens the list from its far end
            known = len(sequence.tokens)
            if known > len(sequence.pages) * page_tokens and not self._make_room(sequence, plan):
                break
            self._schedule(sequence, plan)
        if self.waiting:
            self._admit(plan)
        return plan

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records a step's work. Slots past `computed` held drafts that were not kept."""
        page_tokens, before = self.pool.page_tokens, sequence.computed
        sequence.computed = computed
        if computed - before > 1 or computed % page_tokens == 0:
            self.pool.publish(sequence)
        if (len(sequence.pages) - 1) * page_tokens >= len(sequence.tokens):
            self.pool.shrink(sequence, len(sequence.tokens))

    def _schedule(self, sequence: Sequence, plan: Plan) -> None:
        rows = min(len(sequence.tokens) - sequence.computed, plan.budget)
        sequence.stop = sequence.computed + rows
        plan.budget -= rows
        plan.sequences.append(sequence)

    def _make_room(self, sequence: Sequence, plan: Plan) -> bool:
        """Preempts the youngest until the sequence has its next page. False if it was the youngest itself."""
        while not self.pool.grow(sequence, len(sequence.tokens)):
            victim = self.running[-1]
            self.remove(victim)
            self.add(victim)
            self.waiting.move_to_end(victim, last=False)
            victim.passed_over = MOST_OVERTAKES  # it has been set back once already
            victim.preempted = True
            victim.reason = f"preempted: all {self.pool.size} pages were in use"
            self._explained.add(victim)
            plan.waits.append(Waiting(victim.job, victim.reason, preempted=True))
            if victim is sequence:
                return False
        return True

    def _admit(self, plan: Plan) -> None:
        reasons: dict[Sequence, str] = {}
        plan.queue_reason = self._why_none_can_start(plan)
        for sequence in [] if plan.queue_reason else list(islice(self.waiting, LOOKAHEAD + plan.budget)):
            if reason := self._try_to_start(sequence, plan):
                reasons[sequence] = reason
            else:
                for overtaken in reasons:
                    overtaken.passed_over += 1
            plan.queue_reason = self._why_none_can_start(plan) or _why_none_may_overtake(reasons)
            if plan.queue_reason:
                break

        for sequence in sorted(self._explained | reasons.keys(), key=lambda sequence: sequence.job):
            reason = reasons.get(sequence, "")
            if sequence.preempted:
                reason = f"preempted to free its pages; {reason or plan.queue_reason}"
            elif reason and sequence.passed_over:
                reason += f", passed over {sequence.passed_over}x"
            if reason != sequence.reason:
                sequence.reason = reason
                plan.waits.append(Waiting(sequence.job, reason))
        self._explained = set(reasons)

    def _why_none_can_start(self, plan: Plan) -> str:
        if len(self.running) >= self._max_batch:
            return f"the batch is full ({self._max_batch} running)"
        if plan.budget > 0:
            return ""
        last = plan.sequences[-1]
        if len(last.tokens) - last.computed > 1:
            return f"job {last.job}'s prompt is using the step's {self._step_tokens} tokens"
        return f"running jobs use all of the step's {self._step_tokens} tokens"

    def _try_to_start(self, sequence: Sequence, plan: Plan) -> str:
        """Returns why it cannot, or "" once it has."""
        pool = self.pool
        match = pool.match(sequence.tokens)
        shared = match.tokens + PREFIX_WORTH_WAITING_FOR
        if shared < len(sequence.tokens):
            prefix = sequence.tokens[:shared]
            for other in plan.sequences:
                if (
                    other.computed < shared
                    and other.stop - other.computed > 1
                    and other.tokens[:shared] == prefix
                ):
                    return f"job {other.job} is computing their shared prefix"
        if (needed := pool.pages_needed(sequence, match)) > pool.available:
            return f"needs {needed} page{'s' * (needed > 1)}, {pool.available} free"

        if copy := pool.attach(sequence, match):
            plan.copies.append(copy)
        del self.waiting[sequence]
        self._explained.discard(sequence)
        sequence.reason = ""
        self.running.append(sequence)
        plan.admitted.append(sequence)
        self._schedule(sequence, plan)
        return ""


def _why_none_may_overtake(stuck: dict[Sequence, str]) -> str:
    for sequence in stuck:
        if sequence.passed_over >= MOST_OVERTAKES or len(stuck) >= LOOKAHEAD:
            return f"behind job {sequence.job}, which must start first"
    return ""
