"""Measurements, and the Markdown table of one workload."""

from statistics import median

from msgspec import Struct

from benchmarks.trial import Outcome, Workload

# Engines whose threads spin at barriers slow down many times over when they lose a core.
DISTURBED_SHARE = 0.1


class Row(Struct, kw_only=True):
    """One engine in one format on one workload."""

    engine: str
    weights: str
    bits: int
    is_peer: bool
    settings: dict[str, object]
    kl: float | None = None
    floor_seconds: float | None = None  # what the hardware's measured peak rates would allow
    outcomes: list[Outcome] = []
    error: str | None = None

    @property
    def seconds(self) -> float:
        return median(outcome.seconds for outcome in self.outcomes)

    @property
    def seconds_per_token(self) -> float:
        return median(outcome.seconds / sum(outcome.answer_tokens) for outcome in self.outcomes)

    @property
    def disturbed(self) -> bool:
        return any(run.foreign_cpu_seconds > DISTURBED_SHARE * run.seconds for run in self.outcomes)


def _ratio(row: Row, rows: list[Row]) -> str:
    """By time a token, which orders engines as seconds do wherever their token counts are equal."""
    rivals = [peer for peer in rows if peer.is_peer and peer.bits >= row.bits and not peer.error]
    if row.is_peer or not rivals:
        return ""
    best = min(rivals, key=lambda peer: peer.seconds_per_token)
    return f"**{best.seconds_per_token / row.seconds_per_token:.2f}x** ({best.engine} {best.weights})"


def _cells(row: Row, rows: list[Row]) -> dict[str, str]:
    cells = {"Engine": row.engine, "Weights": row.weights}
    if row.error:
        return cells | {"Seconds": "failed"}
    return cells | {
        "Seconds": f"{row.seconds:.2f}" + (" (disturbed)" if row.disturbed else ""),
        "ms a token": f"{row.seconds_per_token * 1000:.2f}",
        "Best peer / Treadle": _ratio(row, rows),
        "Peak MB": f"{max(outcome.peak_bytes for outcome in row.outcomes) / 1e6:.0f}",
        "Mean KL": "" if row.kl is None else f"{row.kl:.2g}",
        "Share of limit": "" if row.floor_seconds is None else f"{row.floor_seconds / row.seconds:.0%}",
    }


def markdown(workload: Workload, rows: list[Row]) -> str:
    cells = [_cells(row, rows) for row in rows]
    columns = [name for name in max(cells, key=len) if any(line.get(name) for line in cells)]
    lines = [columns, ["---"] * len(columns), *([line.get(name, "") for name in columns] for line in cells)]
    heading = (
        f"### {workload.name}: {len(workload.prompts)} prompts, {workload.at_once} at once, "
        f"{'up to ' if workload.natural else ''}{workload.new_tokens} new tokens each"
    )
    return "\n".join([heading, "", *(f"| {' | '.join(line)} |" for line in lines), ""])
