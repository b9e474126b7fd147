"""How fast a run is going, and how long the rest will take."""

import math
from collections import deque

from treadle.events import Stepped

SAMPLE_S = 0.5
HISTORY_SAMPLES = 400
RECENT_SAMPLES = 4
SAMPLES_TO_ESTIMATE = 4
# A generated token takes about as long as this many prompt tokens. Only the estimate depends on it.
OUTPUT_TOKEN_COST = 3.0


class Waits:
    """The longest wait that ended in each sample, or 0 if none did."""

    def __init__(self) -> None:
        self.history: deque[float] = deque(maxlen=HISTORY_SAMPLES)
        self.latest: float | None = None
        self._longest = 0.0

    def add(self, seconds: float) -> None:
        if seconds > self._longest:
            self._longest = seconds

    def sample(self) -> None:
        self.history.append(self._longest)
        self.latest, self._longest = self._longest or self.latest, 0.0


class Pace:
    """Each history gets a value about twice a second."""

    def __init__(self, start: float):
        self.output_rates: deque[float] = deque(maxlen=HISTORY_SAMPLES)
        self.prefill_rates: deque[float] = deque(maxlen=HISTORY_SAMPLES)
        self.held_pages: deque[float] = deque(maxlen=HISTORY_SAMPLES)
        self.first_tokens = Waits()
        self.token_gaps = Waits()
        self.samples = 0
        self.prefill_tokens = 0
        self._held = 0
        self._sampled = (start, 0, 0)

    def record(self, step: Stepped, output_tokens: int) -> None:
        """`output_tokens` is the run's total after this step."""
        self.prefill_tokens += step.prefill_rows
        self._held = step.held_pages
        self.rest(step.time, output_tokens)

    def rest(self, now: float, output_tokens: int) -> None:
        """Lets time pass, also while there are no steps."""
        then, output_then, prefill_then = self._sampled
        if (seconds := now - then) >= SAMPLE_S:
            self.output_rates.append((output_tokens - output_then) / seconds)
            self.prefill_rates.append((self.prefill_tokens - prefill_then) / seconds)
            self.held_pages.append(self._held)
            self.first_tokens.sample()
            self.token_gaps.sample()
            self._sampled = (now, output_tokens, self.prefill_tokens)
            self.samples += 1

    def seconds_for(self, prompt_tokens: float, output_tokens: float) -> float | None:
        """How long that much work takes at the pace so far."""
        if self.samples < SAMPLES_TO_ESTIMATE:
            return None
        speed = (sum(self.prefill_rates) + OUTPUT_TOKEN_COST * sum(self.output_rates)) / len(
            self.output_rates
        )
        return (prompt_tokens + OUTPUT_TOKEN_COST * output_tokens) / speed if speed else None


def recent(rates: deque[float]) -> float | None:
    count = min(len(rates), RECENT_SAMPLES)
    return sum(rates[-1 - back] for back in range(count)) / count if count else None


def expected_tokens(limit: float, generated: int, early_stops: int) -> float:
    """How many more tokens a job gives, if each has the chance of being the last that was seen so far."""
    if not (early_stops and generated):
        return limit
    mean = generated / early_stops
    return mean * -math.expm1(-limit / mean)
