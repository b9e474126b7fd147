"""N-gram speculation: guess that a job goes on as it did the last time that it said the same thing.

A guess is kept only if it equals what is sampled, so nothing here can change a job's tokens.
"""

from array import array
from collections.abc import Iterable

from msgspec import Struct

from treadle._cpu import longest_repeat

LONGEST_REPEAT = 32
# How often a guess is right after a repeat of each length, until the job's own record says otherwise.
PRIOR_CHANCES = (*(length / (length + 3.5) for length in range(LONGEST_REPEAT)), 0.96)
LEARNING_RATE = 0.08
LONGEST_DRAFT = 32
# A draft must promise this much more than it costs, since both are estimates.
MARGIN = 1.15
# Above this, so few drafts pay that looking for them costs more than they gain.
HOPELESS_PRICE = 0.85
# A draft row's attention, against a job's first row: it finds the pages already fetched.
DRAFT_ATTENTION = 0.6


class Guesser:
    """One job's guesses. Each is scored against the token that came, whether or not it was drafted."""

    __slots__ = ("_chances", "_length", "_seen", "_source", "_tokens")

    def __init__(self, tokens: "array[int]"):
        self._tokens = tokens
        self._seen = len(tokens)
        self._chances = list(PRIOR_CHANCES)
        self._length = 0  # of the repeat
        self._source = 0  # the position of the token that followed it

    def chances(self, above: float, most: int) -> list[float]:
        """For each token of the draft, the chance that it and all before it are kept."""
        self._catch_up()
        chances: list[float] = []
        length = self._length
        chance = self._chances[length]
        while chance > above and len(chances) < min(most, LONGEST_DRAFT):
            chances.append(chance)
            length += length < LONGEST_REPEAT
            chance *= self._chances[length]
        return chances

    def _catch_up(self) -> None:
        tokens, chances, length = self._tokens, self._chances, self._length
        for token in tokens[self._seen :] if length else ():
            right = tokens[self._source] == token
            chances[length] += LEARNING_RATE * (right - chances[length])
            if not right:
                length = 0
                break
            self._source += 1
            length += length < LONGEST_REPEAT
        self._seen, self._length = len(tokens), length
        if not length:
            self._length, self._source = longest_repeat(tokens, LONGEST_REPEAT)

    def draft(self, count: int) -> list[int]:
        period = self._tokens[self._source : self._source + count].tolist()
        return (period * -(-count // len(period)))[:count]


class StepCost(Struct):
    """A step takes as long as the slower of reading the weights and its arithmetic, plus attention."""

    one_row_s: float
    arithmetic_row_s: float
    attention_row_s: float = 0.0  # follows the contexts of the running jobs
    # Recent steps' tokens and time, each as a multiple of what they would have been with no drafts.
    tokens_gained: float = 1.0
    time_added: float = 1.0

    def products(self, rows: int) -> float:
        # Arithmetic never hides completely behind memory.
        return max(self.one_row_s + 0.3 * self.arithmetic_row_s * (rows - 1), self.arithmetic_row_s * rows)

    def seconds(self, jobs: int, drafts: int) -> float:
        return self.products(jobs + drafts) + self.attention_row_s * (jobs + DRAFT_ATTENTION * drafts)

    def observe(self, *, jobs: int, drafts: int, accepted: int, seconds: float) -> None:
        """Learns from a step that had no prefill."""
        attention = max(seconds - self.products(jobs + drafts), 0) / (jobs + DRAFT_ATTENTION * drafts)
        self.attention_row_s += LEARNING_RATE * (attention - self.attention_row_s)
        self.tokens_gained += LEARNING_RATE * (1 + accepted / jobs - self.tokens_gained)
        self.time_added += LEARNING_RATE * (
            self.seconds(jobs, drafts) / self.seconds(jobs, 0) - self.time_added
        )


def choose_drafts(
    guessers: Iterable[tuple[Guesser, int]], cost: StepCost, *, decoding: int, rows: int, budget: int
) -> dict[Guesser, int]:
    """Adds the likeliest draft rows, for as long as each promises more than its time earns on average.

    `guessers` come with the most tokens that each may draft. `decoding` of the step's `rows` are decodes.
    """
    tokens_per_s = decoding / cost.seconds(decoding, 0) * max(cost.tokens_gained / cost.time_added, 1)

    def price(added: int) -> float:
        return MARGIN * tokens_per_s * (cost.seconds(rows, added + 1) - cost.seconds(rows, added))

    floor = price(0)
    if floor > HOPELESS_PRICE:
        return {}
    offers = [(chance, guesser) for guesser, most in guessers for chance in guesser.chances(floor, most)]
    offers.sort(key=lambda offer: -offer[0])
    counts: dict[Guesser, int] = {}
    for added, (chance, guesser) in enumerate(offers[:budget]):
        if chance < price(added):
            break
        counts[guesser] = counts.get(guesser, 0) + 1
    return counts
