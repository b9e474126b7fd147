"""The last line: the keys that apply, or the filter as it is typed."""

from collections.abc import Callable

from rich.segment import Segment

from treadle_tui.dashboard.canvas import Canvas
from treadle_tui.dashboard.drawing import Line, fit, spread, tail
from treadle_tui.dashboard.palette import Palettes

_ALWAYS = {"p": "pause", "x": "cancel", "?": "help", "q": "quit"}
TABLE_KEYS = {"⏎": "details", "/": "filter", "s": "sort", "f": "follow", "v": "charts"} | _ALWAYS
DETAILS_KEYS = {"esc": "back", "←→": "other job", "tab": "next pane"} | _ALWAYS
FILTER_KEYS = {"⏎": "keep", "esc": "clear"}
FILTER_HINT = "a stage, running, done, or any text; ! negates"


class Footer(Canvas):
    """Textual's own footer and text box are laid out anew at each change, which takes a tenth of a second."""

    def __init__(self, palettes: Palettes, typed: Callable[[], str | None]):
        super().__init__()
        self.keys = TABLE_KEYS
        self._ink = palettes.band
        self._typed = typed

    def draw(self, width: int, height: int) -> list[Line]:
        ink, typed = self._ink, self._typed()
        keys = [
            segment
            for key, name in (self.keys if typed is None else FILTER_KEYS).items()
            for segment in (Segment(f" {key}", ink.brand), Segment(f" {name}" + " " * (width > 84), ink.text))
        ]
        if typed is None:
            return [fit(keys, width, ink)]
        box = [Segment(" /", ink.brand), Segment(tail(f"{typed}▏", width - 24).rstrip(), ink.strong)]
        return [
            fit(
                spread([*box, Segment("" if typed else FILTER_HINT, ink.muted)], keys, width, ink), width, ink
            )
        ]
