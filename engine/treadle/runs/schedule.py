"""Prompts and a load pattern -> every job of a run, in the order of release."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import msgspec
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from treadle.errors import OptionError
from treadle.request import PROMPT_FIELDS, Request, Unreadable, job_id

MAX_JOBS = 5_000_000

Addition = Literal["typed", "branch", "file"]  # how a job joined a run that was under way

_PART_OF_THE_KEY = {"id", "system", "choice", *PROMPT_FIELDS}


class Entry(Struct, frozen=True, gc=False):
    """One record of a prompt file."""

    request: Request | Unreadable
    later_turns: tuple[str, ...] = ()  # each is asked after the model's answer to the one before


class Level(Struct, frozen=True):
    """How hard jobs are pressed on the source. None is no limit."""

    request_rate: float | None = None
    max_concurrency: int | None = None

    def __str__(self) -> str:
        limits = [
            f"{self.request_rate:g} a second" if self.request_rate else "",
            f"{self.max_concurrency} at once" if self.max_concurrency else "",
        ]
        return ", ".join(filter(None, limits)) or "no limit"


class Load(Struct, frozen=True, kw_only=True):
    levels: tuple[Level, ...] = (Level(),)  # several make a sweep
    burstiness: float = 1.0
    num_prompts: int | None = None
    repeat: int = 1
    shuffle: bool = False
    num_warmups: int = 0
    seed: int = 0

    def gaps(self, level: Level) -> Iterator[float]:
        """Seconds between arrivals: gamma-distributed, which for a burstiness of 1 is a Poisson process."""
        rate, shape, draws = level.request_rate, self.burstiness, random.Random(self.seed)
        while True:
            if rate is None:
                yield 0.0
            else:
                yield 1 / rate if math.isinf(shape) else draws.gammavariate(shape, 1 / shape) / rate


# What makes a job the same job in another sitting: its content's hash, occurrence, choice and level.
Key = tuple[str, int, int, int]


class Ticket(Struct, frozen=True, gc=False):
    """A job that is planned. Repeats and levels share their `request`."""

    request: Request | Unreadable  # for a later turn, with that turn alone as its prompt
    content: str  # a hash of the id and the content
    occurrence: int
    position: int  # in the input, from 1
    turn: int  # above 1, it follows the ticket before it
    level: int
    added: Addition | None = None

    @property
    def id(self) -> str:
        return job_id(self.request, self.position)

    @property
    def choice(self) -> int:
        return (self.request.choice or 0) if isinstance(self.request, Request) else 0

    @property
    def key(self) -> Key:
        return self.content, self.occurrence, self.choice, self.level

    def numbered(self) -> Request | Unreadable:
        """The request, with the id and seed that it has wherever a run starts and in whatever order."""
        if isinstance(self.request, Unreadable):
            return replace(self.request, number=self.position)
        return replace(self.request, number=self.position, occurrence=self.occurrence)


def schedule(entries: Sequence[Entry], load: Load, first_position: int = 1) -> list[Ticket]:
    contents = [_content(entry.request) for entry in entries]
    copies: Counter[str] = Counter()
    earlier_copies = []
    for content in contents:
        earlier_copies.append(copies[content])
        copies[content] += 1

    def occurrence(index: int, lap: int) -> int:
        return earlier_copies[index] + lap * copies[contents[index]]

    def in_order(indices: Iterable[int], lap: int) -> list[int]:
        # Sorting by a hash gives the same order in every version of Python, and after an edit.
        def draw(index: int) -> int:
            return xxhash.xxh3_64_intdigest(
                f"{load.seed} {contents[index]} {occurrence(index, lap)}".encode()
            )

        return sorted(indices, key=draw) if load.shuffle else list(indices)

    chosen = in_order(range(len(entries)), 0)[: load.num_prompts]
    per_lap = sum(len(entries[i].request.samples()) * (1 + len(entries[i].later_turns)) for i in chosen)
    if (count := per_lap * load.repeat * len(load.levels)) > MAX_JOBS:
        raise OptionError(f"this makes {count:,} jobs, and a run holds at most {MAX_JOBS:,}")
    jobs = {index: list(_jobs(entries[index], contents[index], first_position + index)) for index in chosen}
    return [
        Ticket(request, content, occurrence(index, lap), first_position + index, turn, level)
        for level in range(len(load.levels))
        for lap in range(load.repeat)
        for index in in_order(chosen, lap)
        for request, content, turn in jobs[index]
    ]


def given_fields(request: Request | Unreadable) -> dict[str, Any]:
    """The settings that a request's line or the flags gave it."""
    if isinstance(request, Unreadable):
        return {}
    return as_json(
        {name: value for name, value in request.given_fields().items() if name not in _PART_OF_THE_KEY}
    )


def as_json(fields: dict[str, Any]) -> dict[str, Any]:
    """As they would be read back from a results file."""
    return msgspec.json.decode(msgspec.json.encode(fields), type=dict[str, Any])


def _content(request: Request | Unreadable) -> str:
    if isinstance(request, Request):
        return request.identity().hex()
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode((request.id, request.error)))


def _jobs(entry: Entry, first: str, position: int) -> Iterator[tuple[Request | Unreadable, str, int]]:
    for sample in entry.request.samples():
        yield sample, first, 1
        content = first
        for turn, text in enumerate(entry.later_turns, 2):
            assert isinstance(sample, Request)
            content = xxhash.xxh3_128_hexdigest(f"{content} {text}".encode())
            name, meta = f"{job_id(sample, position)}/{turn}", {**sample.meta, "turn": turn}
            yield replace(sample, id=name, prompt=text, meta=meta), content, turn
