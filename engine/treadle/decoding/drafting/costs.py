"""What a step takes on one backend, and so what a draft row must promise."""

from array import array
from time import perf_counter
from typing import Self

from msgspec import Struct

from treadle._cpu import Sampler
from treadle.backends.batch import Backend, Span
from treadle.backends.program import Program

LEARNING_RATE = 0.08
# A draft must promise this much more than it costs, since both are estimates.
MARGIN = 1.15
# A draft row's attention, against a job's first row: it finds the pages already fetched.
DRAFT_ATTENTION = 0.6
# Enough rows for arithmetic, not memory, to set a step's time.
ARITHMETIC_ROWS = 24
WARM_UP_ROUNDS = 3


class StepCost(Struct):
    """A step takes as long as the slower of reading the weights and its arithmetic, plus attention."""

    one_row_s: float
    arithmetic_row_s: float
    has_experts: bool = False
    attention_row_s: float = 0.0  # follows the contexts of the running jobs
    # Recent steps' tokens and time, each as a multiple of what they would have been with no drafts.
    tokens_gained: float = 1.0
    time_added: float = 1.0

    @classmethod
    def warm_up(cls, backend: Backend, program: Program, vocabulary: int) -> Self:
        """Brings the weights into memory and the threads up to speed, and measures what a row costs."""
        greedy = Sampler(vocabulary=vocabulary, temperature=0)

        def seconds(rows: int) -> float:
            draft = [row % vocabulary for row in range(1, rows)]  # like tokens would share their experts
            started = perf_counter()
            backend.sample([Span(array("i", [0]), 0, 1, draft, array("i", [0]), rows, greedy)])
            return perf_counter() - started

        rounds = [(seconds(1), seconds(ARITHMETIC_ROWS)) for _ in range(WARM_UP_ROUNDS)]
        one_row, many_rows = map(min, zip(*rounds, strict=True))
        return cls(one_row, many_rows / ARITHMETIC_ROWS, has_experts=bool(program.mixtures))

    def products(self, rows: int) -> float:
        row_s = 0.3 * self.arithmetic_row_s  # arithmetic never hides completely behind memory
        if self.has_experts:  # each row brings weights of its own, so the first few are no cheaper
            row_s = max(
                row_s, (self.arithmetic_row_s * ARITHMETIC_ROWS - self.one_row_s) / (ARITHMETIC_ROWS - 1)
            )
        return max(self.one_row_s + row_s * (rows - 1), self.arithmetic_row_s * rows)

    def seconds(self, jobs: int, drafts: int) -> float:
        return self.products(jobs + drafts) + self.attention_row_s * (jobs + DRAFT_ATTENTION * drafts)

    def observe(
        self, *, jobs: int, drafts: int, seconds: float, accepted: int = 0, drafting_s: float = 0
    ) -> None:
        """Learns from a step that had no prefill."""
        attention = max(seconds - self.products(jobs + drafts), 0) / (jobs + DRAFT_ATTENTION * drafts)
        self.attention_row_s += LEARNING_RATE * (attention - self.attention_row_s)
        self.tokens_gained += LEARNING_RATE * (1 + accepted / jobs - self.tokens_gained)
        time_added = (self.seconds(jobs, drafts) + drafting_s) / self.seconds(jobs, 0)
        self.time_added += LEARNING_RATE * (time_added - self.time_added)


class Market:
    """One step's draft rows. Time is priced in the tokens that it earns on average."""

    def __init__(self, cost: StepCost, *, decoding: int, rows: int, budget: int):
        """`decoding` of the step's `rows` are decodes."""
        self._cost, self._rows = cost, rows
        gain = max(cost.tokens_gained / cost.time_added, 1)
        self.tokens_per_s = MARGIN * gain * decoding / cost.seconds(decoding, 0)
        self.left = budget
        self.sold = 0

    def price(self) -> float:
        """The chance of being kept that one more row needs."""
        cost, rows = self._cost, self._rows
        return self.tokens_per_s * (cost.seconds(rows, self.sold + 1) - cost.seconds(rows, self.sold))

    def sell(self, rows: int) -> None:
        self.sold += rows
        self.left -= rows
