"""Draws a report for a terminal. All text goes in as `Text`, so none of it is read as markup."""

import math
from collections.abc import Iterable, Iterator
from typing import TextIO

from rich import table
from rich.console import Console, RenderableType
from rich.text import Text

from treadle_tui.report.charts import BINS, PHASES, Curves, Histograms, Timeline
from treadle_tui.report.content import Section, Table
from treadle_tui.text import EIGHTHS, duration, milliseconds, rate, visible

WIDEST = 140
UNSEEN_WIDTH = 110  # where there is no terminal to measure
LABEL_CELLS = 16
_RUN_COLOURS = ("blue", "magenta")
_PHASE_MARKS = dict(zip(PHASES, (("─", "dim"), ("▒", "yellow"), ("█", "green")), strict=True))


def drawn(sections: Iterable[Section], screen: TextIO) -> str:
    console = Console(file=screen, highlight=False)
    console.width = min(console.width, WIDEST) if screen.isatty() else UNSEEN_WIDTH
    with console.capture() as capture:
        for section in sections:
            console.print()
            console.print(Text(visible(section.title), "bold cyan"))
            for part in _parts(section, console.width):
                console.print(part)
        console.print()
    return "\n".join(line.rstrip() for line in capture.get().split("\n"))


def _parts(section: Section, width: int) -> Iterator[RenderableType]:
    match section:
        case Table():
            if section.rows:
                yield _table(section, width)
        case Histograms():
            yield _histograms(section, width)
        case Timeline():
            yield from _timeline(section, width)
        case Curves():
            yield _curves(section, width)
    if isinstance(section, Table) and section.note:
        yield Text(visible(section.note), "dim")


def _grid(header: list[str]) -> table.Table:
    return table.Table(
        box=None,
        show_header=bool(header),
        header_style="dim",
        pad_edge=False,
        collapse_padding=True,
        padding=(0, 2),
    )


def _table(section: Table, width: int) -> table.Table:
    grid, count = _grid(section.header), len(section.rows[0])
    prose = section.text_columns == count
    for index, name in enumerate(section.header or [""] * count):
        heading = Text(visible(name))
        if index >= section.text_columns:
            widest = max(len(word) for word in [*name.split(), *(row[index] for row in section.rows)])
            grid.add_column(
                heading, justify="right", min_width=widest, max_width=widest if width < 100 else None
            )
        elif prose and index:
            grid.add_column(heading, overflow="fold", ratio=1)
        else:
            grid.add_column(
                heading, style="" if index else "bold", max_width=max(LABEL_CELLS, width // 5), no_wrap=True
            )
    for row in section.rows:
        grid.add_row(*(Text(visible(cell)) for cell in row))
    return grid


def _histograms(section: Histograms, width: int) -> table.Table:
    grid = _grid([])
    grid.add_column(style="bold")
    grid.add_column(justify="right")
    for chart in section.charts:
        for name, counts, colour in zip(section.runs, chart.counts, _RUN_COLOURS, strict=False):
            cells, peak = max(1, (width - 46) // BINS), max(counts) or 1
            bars = "".join(EIGHTHS[math.ceil(8 * count / peak)] * cells for count in counts)
            grid.add_row(
                Text(f"{chart.name} {name[0]}" if len(section.runs) > 1 else chart.name),
                Text(milliseconds(chart.edges_ms[0])),
                Text(bars, f"{colour} underline"),
                Text.assemble(
                    f"{milliseconds(chart.edges_ms[-1])} ms", (", log scale" * chart.logarithmic, "dim")
                ),
            )
    return grid


def _timeline(section: Timeline, width: int) -> Iterator[RenderableType]:
    grid = _grid([])
    grid.add_column(max_width=LABEL_CELLS, no_wrap=True)
    grid.add_column(no_wrap=True)
    cells = max(10, width - LABEL_CELLS - 3)
    for name, moments in section.jobs:
        ends = [min(cells, round(cells * moment / (section.seconds or 1))) for moment in moments]
        if ends[-1] == ends[0]:  # too short to see
            ends = [min(ends[0], cells - 1)] * len(PHASES) + [min(ends[0] + 1, cells)]
        line = Text(" " * ends[0])
        for (mark, style), start, end in zip(_PHASE_MARKS.values(), ends, ends[1:], strict=False):
            line.append(mark * (end - start), style)
        grid.add_row(Text(visible(name)), line)
    grid.add_row("", Text("0" + duration(section.seconds).rjust(cells - 1), "dim"))
    yield grid
    legend = (
        part
        for phase, (mark, style) in _PHASE_MARKS.items()
        for part in ((mark, style), (f" {phase}  ", "dim"))
    )
    yield Text.assemble(*legend, (section.note, "dim"))


def _curves(section: Curves, width: int) -> table.Table:
    """Lying down, with a bar for each level."""
    grid = _grid(section.levels)
    grid.add_column(style="bold", no_wrap=True)
    cells = max(4, (width - max(map(len, section.levels))) // len(section.values) - 10)
    for name in section.values:
        grid.add_column(Text(name), no_wrap=True)
    for index, level in enumerate(section.levels):
        bars = []
        for values in section.values.values():
            value, peak = values[index], max(filter(None, values), default=1.0)
            bars.append(
                Text.assemble(("━" * math.ceil(cells * (value or 0) / peak), "blue"), f" {rate(value)}")
            )
        grid.add_row(Text(level), *bars)
    return grid
