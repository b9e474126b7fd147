"""What a report says, as tables and charts that the terminal and the page each draw in their own way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from treadle.runs.compare import Comparison
from treadle.runs.report import Report, ratio
from treadle.runs.schedule import Level
from treadle_tui.report.charts import Curves, Histograms, Timeline, histograms, timeline
from treadle_tui.text import ABSENT, counted, draft_outcome, duration, milliseconds, percent, rate, whole

Figures = dict[str, Any]

LATENCY_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2el": "end to end"} | {
    name: name for name in ("queue", "prefill", "decode")
}
ADDITIONS = {"typed": "typed", "branch": "branched", "file": "from a file"}
FORMULAS = (
    "TTFT = queue + prefill, from the job's release. TPOT = decode / (tokens - 1). "
    "ITL = each gap between arrivals of tokens. End to end = TTFT + decode."
)
# A few jobs have no distribution worth drawing in a terminal.
JOBS_FOR_CHARTS = 8
# The most rows of a list: in a terminal, and on the page.
SLOWEST_ROWS = (5, 10)
GROUP_ROWS = (20, 500)
DIFFERENCE_ROWS = (8, 1000)
TIMELINE_ROWS = (12, 400)
EXCERPT_CHARACTERS = (90, 4000)
SHARED_CHARACTERS = (20, 200)


@dataclass(frozen=True)
class Run:
    name: str
    report: Report
    figures: Figures


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]  # empty for a list of labelled facts
    rows: list[list[str]]
    text_columns: int = 1  # the columns after these hold numbers
    note: str = ""


Section = Table | Histograms | Timeline | Curves


def sections(runs: Sequence[Run], comparison: Comparison | None, brief: bool) -> Iterator[Section]:
    """`brief` suits a terminal, and leaves more to the page."""
    room = 0 if brief else 1
    yield _overview(runs)
    timed = [run for run in runs if run.report.timings]
    if timed:
        yield _latencies(runs)
    for run in timed:
        if run.figures["levels"]:
            yield from _sweep(run, runs)
    for run in timed:
        for column, groups in run.figures["by"].items():
            yield _split(_titled(f"by {column}", run, runs), column, groups, GROUP_ROWS[room])
    if timed and (not brief or max(len(run.report.timings) for run in timed) >= JOBS_FOR_CHARTS):
        samples = {
            LATENCY_NAMES[name]: [run.report.whole.latencies_ms[name] for run in runs]
            for name in ("ttft", "tpot", "itl", "e2el")
        }
        yield histograms(samples, [run.name for run in runs])
        for run in timed:
            yield timeline(_titled("timeline", run, runs), run.report, TIMELINE_ROWS[room])
            yield _slowest(_titled("slowest jobs", run, runs), run.figures, SLOWEST_ROWS[room])
    if comparison:
        yield _differences(comparison, room)


def _titled(title: str, run: Run, runs: Sequence[Run]) -> str:
    return f"{title}, {run.name}" if len(runs) > 1 else title


def _overview(runs: Sequence[Run]) -> Table:
    facts = [_facts(run.figures) for run in runs]
    labels = [label for label in facts[0] if any(each[label] for each in facts)]
    rows = [[label, *(each[label] or ABSENT for each in facts)] for label in labels]
    if len(runs) == 1:
        return Table("run", [], rows, text_columns=2)
    first, second = (run.figures for run in runs)
    changes = {
        "output": "output_throughput",
        "median TTFT": "median_ttft_ms",
        "median TPOT": "median_tpot_ms",
    }
    ratios = {name: ratio(second[key] or 0, first[key] or 0) for name, key in changes.items()}
    note = ", ".join(f"{name} ×{value:.2f}" for name, value in ratios.items() if value)
    return Table("runs", ["", *(run.name for run in runs)], rows, 3, note and f"B against A: {note}")


def _facts(figures: Figures) -> dict[str, str]:
    engine, completed = figures["engine"], figures["completed"]
    outcomes = [f"{figures[name]:,} {name}" for name in ("completed", "failed", "cancelled") if figures[name]]
    jobs = ", ".join(outcomes) + (f", in {duration(figures['duration'])}" if completed else "")
    if figures["sittings"] > 1:
        jobs += f" over {figures['sittings']} sittings"
    cached = _share(figures["prefix_cache_hit_rate"])
    faults = ", ".join(f"{count:,} × {cause}" for cause, count in figures["faults"].items())
    build = f", {engine['weights']}, kv {engine['kv']}, {engine['backend']} {engine['instruction_set']}"
    facts = {
        "model": engine["model"] + (build if engine["backend"] else ""),
        "server": engine["url"],
        "settings": " ".join(
            f"{name}={msgspec.json.encode(value).decode()[:60]}"
            for name, value in figures["settings"].items()
        ),
        "jobs": jobs,
        "endings": ", ".join(f"{count:,} {reason}" for reason, count in figures["finish_reasons"].items()),
        "added": ", ".join(f"{count:,} {ADDITIONS[kind]}" for kind, count in figures["added"].items()),
        "faults": faults and f"{faults}; {figures['retries']:,} tried again",
        "replicas": ", ".join(
            f"{counted(count, 'job')} on {replica}" for replica, count in figures["jobs_by_replica"].items()
        ),
        "prompt": completed and f"{counted(figures['total_input_tokens'], 'token')}, {cached} from the cache",
        "output": completed
        and f"{counted(figures['total_output_tokens'], 'token')}, {rate(figures['output_throughput'])} tok/s",
        "throughput": completed
        and f"{rate(figures['request_throughput'])} jobs/s, "
        f"{rate(figures['total_token_throughput'])} tok/s with the prompts",
        "goodput": "",
        "drafts": "",
        "preemptions": figures["preemptions"] and f"{figures['preemptions']:,}",
        "paused": figures["paused"] and f"{counted(figures['paused'], 'job')}, left out of the latencies",
    }
    if limits := figures["goodput"]:
        within = ", ".join(f"{name} {limit:g} ms" for name, limit in limits.items())
        share = _share(figures["goodput_rate"])
        facts["goodput"] = f"{rate(figures['request_goodput'])} jobs/s; {share} of jobs within {within}"
    if drafted := figures["spec_decode_draft_tokens"]:
        facts["drafts"] = (
            f"{draft_outcome(figures['spec_decode_accepted_tokens'], drafted)} "
            f"(the median job {percent(figures['median_job_acceptance_rate'] / 100)})"
        )
        if length := figures["spec_decode_acceptance_length"]:
            facts["drafts"] += f"; acceptance length {length:.2f}"
    return facts


def _share(percentage: float | None) -> str:
    return percent(None if percentage is None else percentage / 100)


def _latencies(runs: Sequence[Run]) -> Table:
    statistics = [name for name in runs[0].report.questions.statistics if name != "std"]
    rows = [
        [
            f"{label} {run.name[0]}" if len(runs) > 1 else label,
            *(milliseconds(run.figures[f"{statistic}_{name}_ms"]) for statistic in statistics),
            f"{run.figures[f'count_{name}']:,}",
        ]
        for name, label in LATENCY_NAMES.items()
        for run in runs
    ]
    return Table("latency, in ms", ["", *statistics, "count"], rows, note=FORMULAS)


def _group_columns(figures: Figures) -> dict[str, Callable[[Figures], str]]:
    """The columns that levels and splits share. The highest percentile stands for the tail."""
    tail = [key.removesuffix("_ttft_ms") for key in figures if key.endswith("_ttft_ms")][-2]

    def latency(key: str) -> Callable[[Figures], str]:
        return lambda group: milliseconds(group[key])

    columns = {"jobs": lambda group: f"{sum(group['finish_reasons'].values()):,}"} | {
        f"{label} {statistic.replace('median', 'p50')}": latency(f"{statistic}_{name}_ms")
        for name, label in (("ttft", "TTFT"), ("tpot", "TPOT"))
        for statistic in ("median", tail)
    }
    if figures["goodput_rate"] is not None:
        columns["good"] = lambda group: _share(group["goodput_rate"])
    return columns


def _sweep(run: Run, runs: Sequence[Run]) -> Iterator[Section]:
    levels = run.figures["levels"]
    swept = "request_rate" if len({level["request_rate"] for level in levels}) > 1 else "max_concurrency"
    names = [str(Level(**{swept: level[swept]})) for level in levels]
    columns = {"tok/s": lambda level: rate(level["output_throughput"])} | _group_columns(levels[0])
    rows = [
        [name, *(cell(level) for cell in columns.values())] for name, level in zip(names, levels, strict=True)
    ]
    yield Table(_titled("sweep, latencies in ms", run, runs), ["level", *columns], rows)
    curves = {
        "output tok/s": "output_throughput",
        "median TTFT, ms": "median_ttft_ms",
        "median TPOT, ms": "median_tpot_ms",
    }
    values = {label: [level[key] for level in levels] for label, key in curves.items()}
    yield Curves(_titled("sweep curves", run, runs), names, values)


def _split(title: str, column: str, groups: dict[str, Figures], most: int) -> Table:
    columns = _group_columns(next(iter(groups.values()))) | {
        "tokens": lambda group: rate(
            None if (tokens := group["total_output_tokens"]) is None else ratio(tokens, group["completed"])
        ),
        "cut": lambda group: f"{group['finish_reasons'].get('length', 0):,}",
        "failed": lambda group: f"{group['failed']:,}",
    }
    rows = [
        [value, *(cell(group) for cell in columns.values())] for value, group in list(groups.items())[:most]
    ]
    note = "Latencies are in ms; tokens is the mean answer; cut jobs reached their token limit."
    return Table(title, [column, *columns], rows, note=note + _left_out(len(groups), most))


def _slowest(title: str, figures: Figures, most: int) -> Table:
    parts = ("e2el", "queue", "prefill", "decode")
    rows = [
        [job["id"], job["finish_reason"], whole(job["prompt_tokens"]), whole(job["new_tokens"])]
        + [ABSENT if (ms := job[f"{part}_ms"]) is None else duration(ms / 1000) for part in parts]
        for job in figures["slowest"][:most]
    ]
    return Table(title, ["id", "ending", "prompt", "new", "total", *parts[1:]], rows, text_columns=2)


def _differences(comparison: Comparison, room: int) -> Table:
    def excerpt(text: str, at: int) -> str:
        start = max(0, at - SHARED_CHARACTERS[room])
        end = start + EXCERPT_CHARACTERS[room]
        return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))

    different = comparison.different
    rows = [
        [each.id, excerpt(each.first, each.at), excerpt(each.second, each.at)]
        for each in different[: DIFFERENCE_ROWS[room]]
    ]
    note = f"{comparison.same:,} the same, {len(different):,} different"
    for count, letter in ((comparison.only_first, "A"), (comparison.only_second, "B")):
        note += f", {count:,} only in {letter}" if count else ""
    note += "." + _left_out(len(different), len(rows))
    return Table("answers that differ", ["id", "A", "B"], rows, text_columns=3, note=note)


def _left_out(count: int, most: int) -> str:
    return f" The first {most:,} are shown; --report has all {count:,}." if count > most else ""
