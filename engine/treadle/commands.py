"""What a debugger can tell a `Source`. The answers come as events."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from msgspec import Struct

from treadle.errors import OptionError

Trigger = Literal["start", "first-token", "end", "text", "prob", "reject", "preempt", "slow", "change"]

_BREAKPOINT = re.compile(
    r"(?:(?P<job>\d+):)?(?:(?P<plain>start|first-token|end|reject|preempt|change)"
    r"|text=(?P<text>.+)|prob<(?P<prob>\d*\.?\d+(?:e-\d+)?)|slow>(?P<slow>\d*\.?\d+)(?:ms)?)",
    re.DOTALL,
)
BREAKPOINT_FORMS = "start, first-token, end, text=REGEX, prob<0.05, reject, preempt, slow>200, change"


class Breakpoint(Struct, frozen=True):
    trigger: Trigger
    job: int | None = None  # None is any
    pattern: str = ""  # for "text"
    limit: float = 0.0  # a probability for "prob", and milliseconds for "slow"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads one of `BREAKPOINT_FORMS`, which `JOB:` before it limits to one job."""
        if not (match := _BREAKPOINT.fullmatch(text)):
            raise OptionError(
                f"{text!r} is no breakpoint; use one of {BREAKPOINT_FORMS}, with or without JOB:"
            )
        trigger: Any = match["plain"] or match.lastgroup
        try:
            re.compile(match["text"] or "")
        except (re.error, OverflowError) as error:
            raise OptionError(f"{text!r} has a bad regular expression: {error}") from None
        if trigger == "prob" and not 0 < float(match["prob"]) <= 1:
            raise OptionError(f"{text!r} needs a probability above 0 and at most 1")
        job, limit = match["job"] and int(match["job"]), float(match["prob"] or match["slow"] or 0)
        return cls(trigger, job or None, match["text"] or "", limit)

    def __str__(self) -> str:
        value = {"text": f"={self.pattern}", "prob": f"<{self.limit:g}", "slow": f">{self.limit:g}"}
        return f"{f'{self.job}:' if self.job else ''}{self.trigger}{value.get(self.trigger, '')}"


class Halt(Struct, frozen=True):
    """Stops the whole engine, and its clock, after the present step. The answer is `Halted`."""


class Go(Struct, frozen=True):
    """Runs until a breakpoint, or until one of these. The answer is `Continued`, and later any `Halted`."""

    steps: int | None = None
    until: Breakpoint | None = None


class SetBreakpoints(Struct, frozen=True):
    breakpoints: Sequence[Breakpoint]


class Configure(Struct, frozen=True, kw_only=True):
    """None leaves a setting as it is. A lower `max_batch` lets the running jobs finish."""

    max_batch: int | None = None
    drafts: bool | None = None

    def __post_init__(self) -> None:
        if self.max_batch is not None and self.max_batch < 1:
            raise OptionError("`max_batch` must be at least 1")


class Inspect(Struct, frozen=True, kw_only=True):
    """Recomputes a job's candidates. The answer is an `Inspection` with the same `key`.

    Give the number of a job that has not finished, or the other fields from a `Result`.
    """

    key: int = 0
    job: int | None = None
    request: Mapping[str, Any] = {}
    token_ids: Sequence[int] = ()
    drafted: Sequence[tuple[int, int]] = ()
    finish_reason: str | None = None


class MapCache(Struct, frozen=True):
    """The answer is a `CacheMap`."""


Command = Halt | Go | SetBreakpoints | Configure | Inspect | MapCache
