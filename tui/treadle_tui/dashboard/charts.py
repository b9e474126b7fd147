"""Live charts of latency and of the cache. Those of throughput are in the header."""

from collections.abc import Sequence

from rich.segment import Segment
from rich.style import Style

from treadle.runs.report import ratio
from treadle_tui.board import Board
from treadle_tui.dashboard.canvas import Canvas
from treadle_tui.dashboard.drawing import Line, box, graph, side_by_side
from treadle_tui.dashboard.palette import Palettes
from treadle_tui.text import duration, percent


class Charts(Canvas):
    def __init__(self, board: Board, palettes: Palettes):
        super().__init__()
        self._board = board
        self._ink = palettes.plain
        self._drawn_for: object = None
        self._lines: list[Line] = []

    def draw(self, width: int, height: int) -> list[Line]:
        if (moment := (width, height, self._board.pace.samples, self._ink.text)) != self._drawn_for:
            self._drawn_for, self._lines = moment, self._charts(width, height)
        return self._lines

    def _charts(self, width: int, height: int) -> list[Line]:
        ink, pace, third = self._ink, self._board.pace, width // 3
        pages = self._board.ready.pages if self._board.ready else 0

        def chart(
            name: str, now: str, values: Sequence[float], style: Style, width: int, peak: int
        ) -> list[Line]:
            body = graph(values, width - 4, height - 2, style, peak)
            return box([Segment(name, style)], [Segment(now, ink.strong)], body, width, ink)

        first, gaps = pace.first_tokens, pace.token_gaps
        held = percent(ratio(pace.held_pages[-1], pages) if pace.held_pages else None)
        return side_by_side(
            chart("first token", duration(first.latest), first.history, ink.prefill, third, 0),
            chart("token gap", duration(gaps.latest), gaps.history, ink.done, third, 0),
            chart("cache held", held, pace.held_pages, ink.cached, width - 2 * third, pages),
        )
