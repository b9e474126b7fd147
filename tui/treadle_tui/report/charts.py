"""The numbers behind a report's charts."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from treadle.runs.report import Report, Timing

BINS = 32
# Values that span more than this ratio get a logarithmic axis.
LOGARITHMIC_FROM = 20
PHASES = ("queue", "prefill", "decode")


@dataclass(frozen=True)
class Histogram:
    name: str
    edges_ms: list[float]
    logarithmic: bool
    counts: list[list[int]]  # for each run


@dataclass(frozen=True)
class Histograms:
    title: str
    runs: list[str]
    charts: list[Histogram]


@dataclass(frozen=True)
class Timeline:
    title: str
    seconds: float
    jobs: list[tuple[str, list[float]]]  # an id, and the times at which its `PHASES` begin and end
    note: str


@dataclass(frozen=True)
class Curves:
    title: str
    levels: list[str]  # each names only the limit that the sweep changes
    values: dict[str, list[float | None]]


def histograms(samples: Mapping[str, Sequence["array[float]"]], runs: list[str]) -> Histograms:
    charts = []
    for name, each_run in samples.items():
        if filled := [np.frombuffer(values) for values in each_run if values]:
            low, high = min(float(data.min()) for data in filled), max(float(data.max()) for data in filled)
            logarithmic = low > 0 and high > LOGARITHMIC_FROM * low
            edges = (np.geomspace if logarithmic else np.linspace)(low, max(high, low + 1e-3), BINS + 1)
            counts = [np.histogram(values, edges)[0].tolist() for values in each_run]
            charts.append(Histogram(name, edges.tolist(), logarithmic, counts))
    return Histograms("histograms", runs, charts)


def timeline(title: str, report: Report, most: int) -> Timeline:
    jobs = list(report.timeline())
    shown = [jobs[round(index)] for index in np.linspace(0, len(jobs) - 1, min(most, len(jobs)))]
    seconds = max(start + timing.e2el_s for start, timing in jobs)
    note = f"{len(shown):,} of {len(jobs):,} jobs, evenly spaced." if len(shown) < len(jobs) else ""
    return Timeline(title, seconds, [(timing.id, _moments(start, timing)) for start, timing in shown], note)


def _moments(start: float, timing: Timing) -> list[float]:
    return [start, start + timing.queue_s, start + timing.queue_s + timing.prefill_s, start + timing.e2el_s]
