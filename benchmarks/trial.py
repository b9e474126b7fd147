"""What passes between the benchmark and the process that runs one engine.

The peers' environment imports this module too, so it needs nothing but msgspec.
"""

import math
from typing import Any

from msgspec import Struct


class Workload(Struct, frozen=True):
    name: str
    prompts: list[list[int]]
    at_once: int
    new_tokens: int
    natural: bool  # answers end at EOS, so engines may give different numbers of tokens

    def cache_tokens(self, page_tokens: int) -> int:
        """Room for the largest jobs to run at once with nothing shared."""
        pages = sorted(
            math.ceil((len(prompt) + self.new_tokens + 1) / page_tokens) for prompt in self.prompts
        )
        return sum(pages[-self.at_once :]) * page_tokens


class Setup(Struct, frozen=True):
    """One engine with one model, in the runner's own terms."""

    model: str
    threads: int
    settings: dict[str, Any]


class Timing(Struct, frozen=True, tag=True):
    setup: Setup
    workload: Workload


class Scoring(Struct, frozen=True, tag=True):
    """Asks for float32 logits at every position, written raw in row order."""

    setup: Setup
    token_ids: list[int]


class Outcome(Struct, frozen=True):
    seconds: float
    answer_tokens: list[int]  # a count for each prompt, a final EOS included
    peak_bytes: int
    foreign_cpu_seconds: float = 0.0  # used by other programs meanwhile
