"""A run's figures, from its results alone, with the keys and meanings of `vllm bench serve`."""

import heapq
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from treadle.events import Provenance, Result
from treadle.runs.results import Record, Stretch
from treadle.runs.schedule import Level

LATENCIES = ("ttft", "tpot", "itl", "e2el", "queue", "prefill", "decode")
GOODPUT_LATENCIES = ("ttft", "tpot", "e2el")
SLOWEST_JOBS = 10
NO_VALUE = "(none)"
_COUNTS = (
    "prompt_tokens",
    "cached_tokens",
    "new_tokens",
    "draft_tokens",
    "accepted_draft_tokens",
    "draft_steps",
    "preemptions",
)
# The figures that need a count, and so are absent if a server left it out of any result.
_RESTING_ON = {
    "prompt_tokens": ("total_input_tokens", "total_token_throughput", "prefix_cache_hit_rate"),
    "cached_tokens": ("total_cached_tokens", "prefix_cache_hit_rate"),
    "new_tokens": ("total_output_tokens", "output_throughput", "total_token_throughput"),
    "draft_tokens": (
        "spec_decode_draft_tokens",
        "spec_decode_accepted_tokens",
        "spec_decode_acceptance_rate",
    ),
    "draft_steps": ("spec_decode_num_drafts", "spec_decode_acceptance_length"),
    "preemptions": ("preemptions",),
}


def ratio(part: float, whole: float) -> float | None:
    """None where the ratio is undefined."""
    return part / whole if whole > 0 else None


def latencies(result: Result) -> dict[str, float]:
    """A job's own, in seconds. One of a single token has no `tpot`."""
    ttft = result.queue_s + result.prefill_s
    seconds = {
        "ttft": ttft,
        "e2el": ttft + result.decode_s,
        "queue": result.queue_s,
        "prefill": result.prefill_s,
        "decode": result.decode_s,
    }
    if result.new_tokens > 1:
        seconds["tpot"] = result.decode_s / (result.new_tokens - 1)
    if "queue_s" in result.absent:
        del seconds["queue"], seconds["prefill"]
    return seconds


class Questions(Struct, frozen=True, kw_only=True):
    """What a report is asked besides its usual figures."""

    goodput: Mapping[str, float] = {}  # the limits, in milliseconds
    percentiles: tuple[float, ...] = (90, 95, 99)
    by: tuple[str, ...] = ()  # columns of `meta`

    @property
    def statistics(self) -> list[str]:
        return ["mean", "std", "median", *(f"p{each:g}" for each in self.percentiles), "max"]


class Timing(Struct, frozen=True, gc=False):
    """What is kept of a completed job."""

    id: str
    finish_reason: str
    prompt_tokens: int | None
    new_tokens: int | None
    stretch: Stretch
    released_at: float
    queue_s: float
    prefill_s: float
    decode_s: float
    e2el_s: float
    queue_known: bool  # otherwise `prefill_s` includes the server's queue


class Tally:
    """Takes results one at a time, and keeps only the numbers that the report needs."""

    def __init__(self, questions: Questions):
        self.latencies_ms = {name: array("d") for name in LATENCIES}
        self._questions = questions
        self._finish_reasons: Counter[str] = Counter()
        self._totals: Counter[str] = Counter()
        self._acceptances = array("d")
        self._absent: set[str] = set()
        self._faults: Counter[str] = Counter()
        self._added: Counter[str] = Counter()
        self._replicas: Counter[int] = Counter()
        # The first release and last token of each stretch. The time between those is not the run's.
        self._stretches: dict[Stretch, tuple[float, float]] = {}

    def add(self, record: Record) -> None:
        self._finish_reasons[record.finish_reason] += 1
        self._totals["retries"] += record.retries
        self._faults.update(record.faults)
        if record.run.added:
            self._added[record.run.added] += 1
        if record.replica:
            self._replicas[record.replica] += 1
        if record.finish_reason == "cancelled" and not (record.prompt_tokens or record.absent):
            return  # it was never released
        stretch = record.run.stretch
        first, last = self._stretches.get(stretch, (math.inf, -math.inf))
        if record.completed:
            seconds = latencies(record)
            last = max(last, record.released_at + seconds["e2el"])
            self._absent.update(record.absent)
            for name in _COUNTS:
                self._totals[name] += getattr(record, name)
            if record.draft_tokens:
                self._acceptances.append(100 * record.accepted_draft_tokens / record.draft_tokens)
            if record.run.paused:
                self._totals["paused"] += 1
            else:
                self._time(seconds, record.itl_ms)
        self._stretches[stretch] = min(first, record.released_at), last

    def origins(self) -> dict[Stretch, float]:
        """For each stretch, the Unix time at which the run would have begun if it had had no gaps."""
        origins, elapsed = {}, 0.0
        for stretch, (first, last) in sorted(self._stretches.items()):
            origins[stretch] = first - elapsed
            elapsed += max(0.0, last - first)
        return origins

    def figures(self) -> dict[str, Any]:
        """Those that are undefined, such as a rate over no time, are None."""
        totals, reasons, questions = self._totals, self._finish_reasons, self._questions
        duration = sum((max(0.0, last - first) for first, last in self._stretches.values()), 0.0)
        completed = reasons.total() - reasons["error"] - reasons["cancelled"]
        accepted, draft_steps = totals["accepted_draft_tokens"], totals["draft_steps"]
        figures = {
            "duration": duration,
            "completed": completed,
            "failed": reasons["error"],
            "cancelled": reasons["cancelled"],
            "paused": totals["paused"],
            "finish_reasons": dict(reasons.most_common()),
            "added": dict(self._added.most_common()),
            "retries": totals["retries"],
            "faults": dict(self._faults.most_common()),
            "jobs_by_replica": {str(replica): jobs for replica, jobs in sorted(self._replicas.items())},
            "total_input_tokens": totals["prompt_tokens"],
            "total_cached_tokens": totals["cached_tokens"],
            "total_output_tokens": totals["new_tokens"],
            "request_throughput": ratio(completed, duration),
            "request_goodput": ratio(totals["good"], duration) if questions.goodput else None,
            "goodput_rate": ratio(100 * totals["good"], reasons.total()) if questions.goodput else None,
            "output_throughput": ratio(totals["new_tokens"], duration),
            "total_token_throughput": ratio(totals["prompt_tokens"] + totals["new_tokens"], duration),
            "prefix_cache_hit_rate": ratio(100 * totals["cached_tokens"], totals["prompt_tokens"]),
            "preemptions": totals["preemptions"],
            "spec_decode_num_drafts": draft_steps,
            "spec_decode_draft_tokens": totals["draft_tokens"],
            "spec_decode_accepted_tokens": accepted,
            "spec_decode_acceptance_rate": ratio(100 * accepted, totals["draft_tokens"]),
            "spec_decode_acceptance_length": ratio(draft_steps + accepted, draft_steps),
        }
        for name in self._absent:
            figures |= dict.fromkeys(_RESTING_ON.get(name, ()))
        if "new_tokens" in self._absent and "tpot" in questions.goodput:
            figures["request_goodput"] = figures["goodput_rate"] = None
        samples = {f"{name}_ms": values for name, values in self.latencies_ms.items()}
        for name, values in (samples | {"job_acceptance_rate": self._acceptances}).items():
            figures[f"count_{name.removesuffix('_ms')}"] = len(values)
            for statistic, value in zip(questions.statistics, _statistics(values, questions), strict=True):
                figures[f"{statistic}_{name}"] = value
        return figures

    def _time(self, seconds: dict[str, float], itl_ms: list[float]) -> None:
        for name, value in seconds.items():
            self.latencies_ms[name].append(1000 * value)
        # Tokens of one step arrive together, and ITL is the time between arrivals.
        self.latencies_ms["itl"].extend(filter(None, itl_ms))
        limits = self._questions.goodput.items()
        self._totals["good"] += all(seconds.get(name, 0.0) <= limit / 1000 for name, limit in limits)


class Report:
    """A run as a whole, by level, by the columns asked for, and job by job."""

    def __init__(self, records: Iterable[Record], questions: Questions | None = None):
        self.questions = questions = questions or Questions()
        self.whole = Tally(questions)
        self.records = 0
        self.timings: list[Timing] = []
        self.columns: dict[str, None] = {}  # those of `meta`, in order of appearance
        self._engine: Provenance | None = None
        self._run = ""
        self._settings: dict[str, Any] = {}
        self._sittings: set[int] = set()
        self._levels: dict[tuple[int, Level], Tally] = defaultdict(lambda: Tally(questions))
        self._splits: dict[str, dict[str, Tally]] = {
            column: defaultdict(lambda: Tally(questions)) for column in questions.by
        }
        for record in records:
            self._add(record)

    def timeline(self) -> Iterator[tuple[float, Timing]]:
        """Each completed job in order of release, with the seconds of the run at which that was."""
        origins = self.whole.origins()
        for timing in sorted(self.timings, key=lambda each: (each.stretch, each.released_at)):
            yield timing.released_at - origins[timing.stretch], timing

    def values_of(self, column: str) -> list[str]:
        return sorted(self._splits[column], key=_naturally)

    def figures(self) -> dict[str, Any]:
        levels = sorted(self._levels.items(), key=lambda item: item[0][0]) if len(self._levels) > 1 else []
        slowest = heapq.nlargest(SLOWEST_JOBS, self.timings, key=lambda each: each.e2el_s)
        return {
            "run": self._run,
            "model_id": self._engine.model if self._engine else None,
            "engine": msgspec.to_builtins(self._engine),
            "settings": self._settings,
            "sittings": len(self._sittings),
            "goodput": dict(self.questions.goodput),
            **self.whole.figures(),
            "slowest": [_slow_job(timing) for timing in slowest],
            "levels": [msgspec.structs.asdict(level) | tally.figures() for (_, level), tally in levels],
            "by": {
                column: {value: groups[value].figures() for value in self.values_of(column)}
                for column, groups in self._splits.items()
            },
        }

    def _add(self, record: Record) -> None:
        place = record.run
        self.records += 1
        self._engine, self._run, self._settings = record.engine, place.id, place.settings
        self._sittings.add(place.sitting)
        self.columns |= dict.fromkeys(record.meta)
        self.whole.add(record)
        self._levels[place.level, place.load].add(record)
        for column, groups in self._splits.items():
            groups[_label(look_up(record.meta, column))].add(record)
        if record.completed and not place.paused:
            times = (
                record.released_at,
                record.queue_s,
                record.prefill_s,
                record.decode_s,
                latencies(record)["e2el"],
            )
            counts = record.told("prompt_tokens"), record.told("new_tokens")
            stretch, queue_known = place.stretch, "queue_s" not in record.absent
            self.timings.append(
                Timing(record.id, record.finish_reason, *counts, stretch, *times, queue_known)
            )


def look_up(meta: Any, column: str) -> Any:
    """A column in any letter case. `a.b` is the field `b` of the column `a`."""
    if not isinstance(meta, Mapping):
        return None
    if column in meta:
        return meta[column]
    folded = {name.lower().replace(" ", "_"): value for name, value in meta.items()}
    first, _, rest = (name := column.lower().replace(" ", "_")).partition(".")
    return folded.get(name) if name in folded or not rest else look_up(folded.get(first), rest)


def _label(value: Any) -> str:
    if value is None:
        return NO_VALUE
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _naturally(label: str) -> tuple[bool, int, str]:
    return label == NO_VALUE, len(label) if label.isdecimal() else 1 << 30, label


def _slow_job(timing: Timing) -> dict[str, Any]:
    figures = {name: getattr(timing, name) for name in ("id", "finish_reason", "prompt_tokens", "new_tokens")}
    parts = ("e2el", "queue", "prefill", "decode")
    figures |= {f"{name}_ms": 1000 * getattr(timing, f"{name}_s") for name in parts}
    return figures if timing.queue_known else figures | {"queue_ms": None, "prefill_ms": None}


def _statistics(values: "array[float]", questions: Questions) -> list[float | None]:
    if not values:
        return [None] * len(questions.statistics)
    import numpy as np  # not at the top: a front end's first screen should not wait for it

    data = np.frombuffer(values)
    ranks = np.percentile(data, [50, *questions.percentiles, 100])
    return [float(x) for x in (data.mean(), data.std(), *ranks)]
