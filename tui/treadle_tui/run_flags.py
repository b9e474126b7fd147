"""The flags of files, load and reports, and what their values mean."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from treadle.errors import OptionError
from treadle.runs.files.formats import Format
from treadle.runs.report import GOODPUT_LATENCIES, Questions
from treadle.runs.schedule import MAX_JOBS, Level

Number = TypeVar("Number", int, float)

_LIMIT = re.compile(r"(\w+):([\d.]+)")
# Beyond these, gaps between arrivals cannot be drawn.
_SMALLEST, _LARGEST = 1e-6, 1e9


def _flag(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def _count(text: str, *names: str, least: int = 1) -> Any:
    return _flag("Load", text, *names, min=least, max=MAX_JOBS, metavar="N", show_default=False)


FormatFlag = Annotated[
    Format | None, _flag("Prompt files", "Read them as this. By default, by content.", "--format")
]
FieldFlag = Annotated[str | None, _flag("Prompt files", "The field or column that holds the prompt.")]

RequestRate = Annotated[
    str, _flag("Load", "Jobs released a second. A list, as in 1,2,inf, is a sweep.", metavar="RATE")
]
Burstiness = Annotated[float, _flag("Load", "1 is a Poisson process, lower is burstier, inf is even.")]
MaxConcurrency = Annotated[
    str | None,
    _flag(
        "Load",
        "The most jobs in flight. A list, as in 1,4,16, is a sweep.",
        "--max-concurrency",
        "--concurrency",
        metavar="N",
    ),
]
NumPrompts = Annotated[int | None, _count("Run only the first N prompts.", "--num-prompts", "--limit")]
Repeat = Annotated[int, _count("Run the prompts N times, each time with other seeds.")]
Shuffle = Annotated[bool, _flag("Load", "Release the prompts in an order drawn from --seed.", "--shuffle")]
NumWarmups = Annotated[int, _count("First run N jobs that are not recorded.", least=0)]
InputLen = Annotated[int | None, _count("Instead of files, run prompts of N random tokens.")]
OutputLen = Annotated[int | None, _count("Generate exactly N tokens a job.")]
PrefixLen = Annotated[int, _count("Start all synthetic prompts with the same N more tokens.", least=0)]

ReportFlag = Annotated[Path | None, _flag("Report", "Write its figures here, as JSON.", "--report")]
HtmlFlag = Annotated[Path | None, _flag("Report", "Write it here as one self-contained page.")]
Goodput = Annotated[
    list[str] | None,
    _flag("Report", "Count jobs within these limits in ms, as in ttft:500 tpot:50.", metavar="LIMITS"),
]
Percentiles = Annotated[str, _flag("Report", "The percentiles of each latency.", metavar="LIST")]
By = Annotated[list[str] | None, _flag("Report", "Split it by this extra column.", metavar="COLUMN")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]

DEFAULT_PERCENTILES = ",".join(map(str, Questions().percentiles))


def levels(request_rate: str, max_concurrency: str | None) -> tuple[Level, ...]:
    rates = _numbers("--request-rate", request_rate, float, _SMALLEST, math.inf)
    limits = (
        [None]
        if max_concurrency is None
        else _numbers("--max-concurrency", max_concurrency, int, 1, MAX_JOBS)
    )
    if len(rates) > 1 and len(limits) > 1:
        raise OptionError("a sweep is over --request-rate or --max-concurrency, not both")
    return tuple(Level(None if rate > _LARGEST else rate, limit) for rate in rates for limit in limits)


def checked_burstiness(value: float) -> float:
    if not value >= _SMALLEST:
        raise OptionError("--burstiness: expected a number above 0")
    return math.inf if value > _LARGEST else value


def questions(goodput: Sequence[str] | None, percentiles: str, by: Sequence[str] | None) -> Questions:
    limits = {}
    for each in " ".join(goodput or []).replace(",", " ").split():
        if not (match := _LIMIT.fullmatch(each)) or match[1] not in GOODPUT_LATENCIES:
            names = ", ".join(GOODPUT_LATENCIES)
            raise OptionError(
                f"--goodput: expected one of {names} and milliseconds, as in ttft:500, not {each}"
            )
        (limits[match[1]],) = _numbers("--goodput", match[2], float, 0, _LARGEST)
    ranks = sorted(set(_numbers("--metric-percentiles", percentiles, float, 0, 100)))
    return Questions(goodput=limits, percentiles=tuple(ranks), by=tuple(by or ()))


def with_limits_joined(arguments: Sequence[str]) -> list[str]:
    """Lets `--goodput ttft:500 tpot:50` be written as it is for vLLM, though a flag takes one value."""
    joined: list[str] = []
    for argument in arguments:
        if joined[-2:-1] == ["--goodput"] and _LIMIT.fullmatch(argument):
            joined[-1] += f" {argument}"
        else:
            joined.append(argument)
    return joined


def _numbers(flag: str, text: str, kind: Callable[[str], Number], least: float, most: float) -> list[Number]:
    try:
        numbers = [kind(each) for each in text.split(",")]
    except ValueError:
        numbers = []
    if not numbers or not all(least <= number <= most for number in numbers):
        limits = "above 0" if math.isinf(most) else f"from {least:,.0f} to {most:,.0f}"
        raise OptionError(f"{flag}: expected {'whole ' * (kind is int)}numbers {limits}, not {text}")
    return numbers
