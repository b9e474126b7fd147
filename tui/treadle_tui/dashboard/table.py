"""The table of jobs. Only the rows in view are ever drawn."""

from typing import ClassVar

from rich.segment import Segment
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message

from treadle_tui.board import Board
from treadle_tui.dashboard.canvas import Canvas
from treadle_tui.dashboard.drawing import Line, fit
from treadle_tui.dashboard.palette import Palettes
from treadle_tui.dashboard.rows import Columns, heading, row
from treadle_tui.job import Job

HEADING_LINES = 1
FINISHED_ROWS_IN_VIEW = 2  # above the oldest unfinished job, while following


class JobTable(Canvas, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home,g", "end(-1)", show=False),
        Binding("end,G", "end(1)", show=False),
        Binding("enter", "open", "details"),
        Binding("f,F", "follow", "follow"),
    ]

    class Selected(Message):
        """The cursor is on another job."""

    class Opened(Message):
        """The details of the job under the cursor were asked for."""

    def __init__(self, board: Board, palettes: Palettes):
        super().__init__()
        self.following = True
        self._board = board
        self._palettes = palettes
        self._jobs = list(board.jobs.values())
        self._cursor = 0
        self._oldest_unfinished = 0
        self._followed_to = 0
        self._rows: dict[int, tuple[object, Line]] = {}  # those in view, with what each was drawn from
        self.virtual_size = Size(0, HEADING_LINES + len(self._jobs))

    @property
    def selected(self) -> Job:
        return self._jobs[self._cursor]

    def update(self) -> None:
        if self.following and not self._board.over:
            while self._jobs[self._oldest_unfinished].result:
                self._oldest_unfinished += 1
            top = min(max(0, self._oldest_unfinished - FINISHED_ROWS_IN_VIEW), self.max_scroll_y)
            if top != self._top:
                self._followed_to = top
                self._scroll_rows_to(top)
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        board, palettes = self._board, self._palettes
        columns = Columns.fitting(
            width, len(self._jobs), board.longest_id, board.longest_prompt, board.longest_output
        )
        selected = self.selected
        rows = {}
        for job in self._jobs[self._top : self._top + height - HEADING_LINES]:
            reason, is_selected = board.why_waiting(job), job is selected
            state = (job.new_tokens, len(job.text), job.stage, job.computed, job.to_compute)
            source = (state, reason, is_selected, columns, palettes)
            drawn = self._rows.get(job.number)
            if drawn is None or drawn[0] != source:
                ink = palettes.selected if is_selected else palettes.plain
                drawn = source, row(job, reason, columns, is_selected, ink)
            rows[job.number] = drawn
        self._rows = rows
        lines = [heading(columns, self._status(), palettes.band), *(line for _, line in rows.values())]
        return lines + [fit([], width, palettes.plain)] * (height - len(lines))

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        if round(new_value) != self._followed_to:
            self.following = False
        # The cursor stays in view, so that a key never acts on a job that cannot be seen.
        self._place_cursor(min(max(self._cursor, self._top), self._top + self._page - 1))
        super().watch_scroll_y(old_value, new_value)

    def on_resize(self) -> None:
        self._reveal_cursor()

    def on_click(self, event: events.Click) -> None:
        index = self._top + event.y - HEADING_LINES
        if event.y >= HEADING_LINES and index < len(self._jobs):
            self.action_move(index - self._cursor)
            if event.chain > 1:
                self.action_open()

    def action_move(self, rows: int) -> None:
        self.following = False
        self._place_cursor(self._cursor + rows)
        self._reveal_cursor()
        self.redraw()

    def action_page(self, direction: int) -> None:
        target = self._cursor + direction * self._page
        self._scroll_rows_to(self._top + direction * self._page)
        self.action_move(target - self._cursor)

    def action_end(self, direction: int) -> None:
        self.action_move(direction * len(self._jobs))

    def action_open(self) -> None:
        self.following = False
        self.post_message(self.Opened())

    def action_follow(self) -> None:
        self.following = not self.following
        self.update()

    @property
    def _top(self) -> int:
        return round(self.scroll_y)

    @property
    def _page(self) -> int:
        return max(1, self.size.height - HEADING_LINES)

    def _status(self) -> Line:
        ink = self._palettes.band
        if len(self._jobs) <= self._page:
            return []
        if self.following and not self._board.over:
            return [Segment("following ", ink.generating)]
        return [Segment(f"{self._cursor + 1:,} of {len(self._jobs):,} ", ink.muted)]

    def _place_cursor(self, index: int) -> None:
        index = min(max(index, 0), len(self._jobs) - 1)
        if index != self._cursor:
            self._cursor = index
            self.post_message(self.Selected())

    def _reveal_cursor(self) -> None:
        if self.size.height:
            self._scroll_rows_to(min(max(self._top, self._cursor - self._page + 1), self._cursor))

    def _scroll_rows_to(self, top: int) -> None:
        self.scroll_to(y=top, animate=False)
