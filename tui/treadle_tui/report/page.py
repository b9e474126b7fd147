"""Draws a report as one HTML page, which loads nothing and runs nothing."""

from collections.abc import Iterable, Sequence
from importlib import resources

import jinja2

from treadle_tui.report.charts import PHASES
from treadle_tui.report.content import Run, Section
from treadle_tui.text import duration, milliseconds, rate, visible


def page(runs: Sequence[Run], sections: Iterable[Section]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
    )
    environment.filters |= {"duration": duration, "ms": milliseconds, "rate": rate}
    template = environment.from_string((resources.files(__package__) / "page.html").read_text("utf-8"))
    kinds = [(type(section).__name__, section) for section in sections]
    return template.render(runs=runs, sections=kinds, phases=PHASES)


def _printable(value: object) -> object:
    if type(value) is str:
        return visible(value, keep="\n\t")
    return round(value, 2) if isinstance(value, float) else value
