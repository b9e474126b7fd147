"""N-gram speculation: guess that a job goes on as it did the last time that it said the same thing.

A guess is kept only if it equals what is sampled, so nothing here can change a job's tokens.
"""

from array import array
from collections.abc import Iterable

from msgspec import Struct

from treadle._cpu import longest_repeat

# How often a guess is right after a repeat of each length, until the job's own record says otherwise.
PRIOR_CHANCES = (0.0, 0.15, 0.3, 0.42, 0.52, 0.6, 0.66, 0.7, 0.74, 0.77, 0.8, 0.82, 0.88)
LONGEST_REPEAT = len(PRIOR_CHANCES) - 1
LEARNING_RATE = 0.08
LONGEST_DRAFT = 24
# A draft must promise this much more than it costs, since both are estimates.
MARGIN = 1.15


class Guesser:
    """One job's guesses. Each is scored when the next token comes, whether or not it was drafted."""

    __slots__ = ("_chances", "_length", "_source", "_tokens")

    def __init__(self, tokens: "array[int]"):
        self._tokens = tokens
        self._chances = list(PRIOR_CHANCES)
        self._length = 0  # of the repeat
        self._source = 0  # the position of the token that followed it

    def observe(self, token: int) -> None:
        """Call once the token is appended."""
        length = self._length
        if length:
            right = self._tokens[self._source] == token
            self._chances[length] += LEARNING_RATE * (right - self._chances[length])
            if right:
                self._source += 1
                self._length += length < LONGEST_REPEAT
                return
        self._length, self._source = longest_repeat(self._tokens, LONGEST_REPEAT)

    def chances(self, above: float, most: int) -> list[float]:
        """For each token of the draft, the chance that it and all before it are kept."""
        chances: list[float] = []
        length = self._length
        chance = self._chances[length]
        while chance > above and len(chances) < most:
            chances.append(chance)
            length += length < LONGEST_REPEAT
            chance *= self._chances[length]
        return chances

    def draft(self, count: int) -> list[int]:
        period = self._tokens[self._source : self._source + count].tolist()
        return (period * -(-count // len(period)))[:count]


class StepCost(Struct):
    """A step takes as long as reading the weights or as its arithmetic, whichever is slower, plus attention."""

    one_row_s: float
    arithmetic_row_s: float
    attention_row_s: float = 0.0  # follows the contexts of the running jobs

    def products(self, rows: int) -> float:
        # Arithmetic never hides completely behind memory.
        return max(self.one_row_s + 0.3 * self.arithmetic_row_s * (rows - 1), self.arithmetic_row_s * rows)

    def extra_row(self, rows: int) -> float:
        # A draft row finds its job's pages already fetched.
        return self.products(rows + 1) - self.products(rows) + 0.6 * self.attention_row_s

    def observe(self, rows: int, jobs: int, seconds: float) -> None:
        """Learns from a step that had no prefill."""
        attention = max(seconds - self.products(rows), 0) / (jobs + 0.6 * (rows - jobs))
        self.attention_row_s += 0.1 * (attention - self.attention_row_s)


def choose_drafts(
    guessers: Iterable[tuple[Guesser, int]], cost: StepCost, *, decoding: int, rows: int, budget: int
) -> dict[Guesser, int]:
    """Adds the likeliest draft rows for as long as each raises the expected tokens a second.

    `guessers` come with the most tokens that each may draft. `decoding` of the step's `rows` are decodes.
    """
    tokens, seconds = float(decoding), cost.products(decoding) + decoding * cost.attention_row_s
    floor = MARGIN * cost.extra_row(rows) * tokens / seconds
    offers = [(chance, guesser) for guesser, most in guessers for chance in guesser.chances(floor, most)]
    offers.sort(key=lambda offer: -offer[0])
    counts: dict[Guesser, int] = {}
    for added, (chance, guesser) in enumerate(offers[:budget]):
        extra = cost.extra_row(rows + added)
        if chance < MARGIN * extra * tokens / seconds:
            break
        counts[guesser] = counts.get(guesser, 0) + 1
        tokens += chance
        seconds += extra
    return counts
