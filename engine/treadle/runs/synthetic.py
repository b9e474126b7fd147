"""Prompts of random tokens, for load of an exact size."""

import random
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from treadle.errors import OptionError
from treadle.request import Request
from treadle.runs.schedule import MAX_JOBS, Entry

DEFAULT_COUNT = 100
MAX_TOKENS = 100_000_000
# Ordinary tokens in any real vocabulary: special ones come before these, or far after.
TOKENS = range(1000, 8000)


def synthetic_entries(
    count: int, input_len: int, prefix_len: int, seed: int, defaults: Mapping[str, Any]
) -> list[Entry]:
    """Each prompt is a prefix that all share, and then `input_len` tokens of its own."""
    if count > MAX_JOBS or count * (input_len + prefix_len) > MAX_TOKENS:
        raise OptionError(f"there can be {MAX_JOBS:,} synthetic prompts, of {MAX_TOKENS:,} tokens in all")
    tokens, draws = list(TOKENS), random.Random(seed)
    prefix = draws.choices(tokens, k=prefix_len)
    request = Request.from_fields(defaults, "synthetic prompts")
    return [
        Entry(replace(request, token_ids=prefix + draws.choices(tokens, k=input_len))) for _ in range(count)
    ]
