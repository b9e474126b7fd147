"""The table of jobs. Only the rows in view are ever drawn."""

from collections.abc import Callable, Mapping
from typing import ClassVar

from rich.segment import Segment
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message

from treadle_tui.board import Board
from treadle_tui.dashboard.canvas import Canvas
from treadle_tui.dashboard.drawing import Line, fit, head
from treadle_tui.dashboard.footer import edited
from treadle_tui.dashboard.listing import listing_for
from treadle_tui.dashboard.palette import Palettes
from treadle_tui.dashboard.rows import Columns, heading, row
from treadle_tui.job import Job
from treadle_tui.ranks import ORDERS
from treadle_tui.serve_board import ServeBoard
from treadle_tui.text import percent

HEADING_LINES = 1
FINISHED_ROWS_IN_VIEW = 2  # above the running jobs, while following
SEARCH_SLICE_S = 0.005
QUERY_CELLS = 16


class JobTable(Canvas, can_focus=True):
    """While it follows, the view stays on the running jobs. Otherwise it stays on the cursor's job."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(keys, action, priority=True)  # so that they act in the order in which they were typed
        for keys, action in {
            "up,k": "move(-1)",
            "down,j": "move(1)",
            "pageup": "page(-1)",
            "pagedown": "page(1)",
            "home,g": "end(-1)",
            "end,G": "end(1)",
            "enter": "open",
            "s": "sort",
            "r": "reverse",
            "f,F": "follow",
        }.items()
    ]

    class Selected(Message):
        """The cursor is on another job."""

    def __init__(self, board: Board, palettes: Palettes, changes: Callable[[], Mapping[int, str]]):
        """`changes` gives the jobs to mark, each with the text that it has just gained."""
        super().__init__()
        self.following = True
        self.typed: str | None = None  # the filter, while keys go to it
        self.on_open: Callable[[], None] = lambda: None
        self._changes = changes
        self.listing = listing_for(board)
        self._board = board
        self._palettes = palettes
        self._cursor = self.listing[0] if self.listing else 1  # a job's number
        self._chosen = False  # until the user moves it, the cursor goes along with the view
        self._cursor_line = 0  # in the view, when it was last drawn
        self._scrolling = False  # whether the table is moving itself, and not the wheel or the bar
        self._rows: dict[int, tuple[object, Line]] = {}  # those in view, with what each was drawn from
        self.virtual_size = Size(0, HEADING_LINES + len(self.listing))

    @property
    def selected(self) -> Job:
        return self._board.job(self._cursor)

    def update(self) -> None:
        listing = self.listing
        if self.virtual_size.height != HEADING_LINES + len(listing):
            self.set_line_count(HEADING_LINES + len(listing))
        if self.following:
            above = self._page - 1 - FINISHED_ROWS_IN_VIEW if listing.reversed else FINISHED_ROWS_IN_VIEW
            self._scroll_rows_to(listing.running_at() - above)
        else:
            self._scroll_rows_to(listing.index(self._cursor) - min(self._cursor_line, self._page - 1))
        if not (self._chosen or self._in_view):
            self._place_cursor(listing.running_at() if self.following else self._top)
        self.redraw()

    def select(self, number: int) -> None:
        if number not in self.listing:
            self._type("")
            self.typed = None
        if self.virtual_size.height != HEADING_LINES + len(self.listing):
            self.set_line_count(HEADING_LINES + len(self.listing))
        self._go_to(self.listing.index(number))

    def pin(self) -> None:
        """Keeps the cursor on its job."""
        if self.listing:
            self.following, self._chosen = False, True

    def reveal(self) -> bool:
        """Returns whether the cursor was in view. If it was not, it is now."""
        if not (seen := self._in_view):
            self._go_to(self.listing.index(self._cursor))
        return seen

    def draw(self, width: int, height: int) -> list[Line]:
        board, palettes, listing = self._board, self._palettes, self.listing
        columns = Columns.fitting(width, board)
        rows, changes = {}, self._changes()
        for index in range(self._top, min(len(listing), self._top + height - HEADING_LINES)):
            job = board.job(listing[index])
            reason, is_selected = board.why_waiting(job), job.number == self._cursor
            state = (job.new_tokens, len(job.text), job.stage, job.computed, job.to_compute, job.replica)
            fresh = changes.get(job.number)
            source = (state, reason, is_selected, columns, palettes.plain.text, fresh)
            drawn = self._rows.get(job.number)
            if drawn is None or drawn[0] != source:
                ink = palettes.selected if is_selected else palettes.plain
                drawn = source, row(job, reason, columns, is_selected, ink, fresh)
            rows[job.number] = drawn
            if is_selected:
                self._cursor_line = index - self._top
        self._rows = rows
        lines = [heading(columns, self._status(), palettes.band), *(line for _, line in rows.values())]
        if not listing and listing.searched == 1 and height > HEADING_LINES:
            empty = "no client has called yet" if isinstance(board, ServeBoard) else "no jobs yet"
            note = "no job matches; esc clears the filter" if board.total else empty
            lines.append(fit([Segment(f" {note}", palettes.plain.muted)], width, palettes.plain))
        return lines + [fit([], width, palettes.plain)] * (height - len(lines))

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        if not self._scrolling and new_value != old_value and old_value <= self.max_scroll_y:
            self.following, self._chosen = False, True
            index = self.listing.index(self._cursor)
            self._place_cursor(min(max(index, self._top), self._top + self._page - 1))
        super().watch_scroll_y(old_value, new_value)

    def watch_has_focus(self, _has_focus: bool) -> None:
        """No style depends on it, so Textual's restyling is skipped."""

    def on_mount(self) -> None:
        # Half of the time is left for keys, and for the engine's share of the interpreter.
        self._searcher = self.set_interval(2 * SEARCH_SLICE_S, self._search, pause=True)

    def on_resize(self) -> None:
        self.update()

    def take(self, event: events.Key | events.Paste) -> bool:
        """Returns whether it was for the filter."""
        key = event.key if isinstance(event, events.Key) else ""
        if self.typed is None and key == "slash":
            self.typed = self.listing.query
        elif key == "escape" and (self.typed is not None or self.listing.query):
            self._type("")
            self.typed = None
        elif self.typed is None:
            return False
        elif key == "enter":
            self.typed = None
        elif (query := edited(self.typed, event)) is not None:
            self._type(query)
        else:
            return False
        return True

    def on_click(self, event: events.Click) -> None:
        index = self._top + event.y - HEADING_LINES
        if event.y >= HEADING_LINES and index < len(self.listing):
            self._go_to(index)
            if event.chain > 1:
                self.action_open()

    def action_move(self, rows: int) -> None:
        seen = self._in_view or not self.size.height  # details may have taken the table's place
        self._go_to(self.listing.index(self._cursor) + rows if seen else self._top)

    def action_page(self, direction: int) -> None:
        top = self._top + direction * self._page
        self._scroll_rows_to(top)
        self._go_to(top + self._cursor_line)

    def action_end(self, direction: int) -> None:
        self._go_to(len(self.listing) if direction > 0 else 0)

    def action_open(self) -> None:
        self.reveal()
        if self.listing:
            self.following, self._chosen, self.typed = False, True, None
            self.on_open()

    def action_follow(self) -> None:
        self.following = not self.following
        self.update()

    def action_sort(self) -> None:
        self.listing.sort(ORDERS[(ORDERS.index(self.listing.order) + 1) % len(ORDERS)])
        self.update()

    def action_reverse(self) -> None:
        self.listing.reversed = not self.listing.reversed
        self.update()

    @property
    def _top(self) -> int:
        return round(self.scroll_y)

    @property
    def _page(self) -> int:
        return max(1, self.size.height - HEADING_LINES)

    @property
    def _in_view(self) -> bool:
        return self._cursor in self.listing and 0 <= self.listing.index(self._cursor) - self._top < self._page

    def _status(self) -> Line:
        ink, listing = self._palettes.band, self.listing
        status = []
        if listing.query:
            progress = f" {percent(listing.searched)}" if listing.searched < 1 else ""
            status.append(Segment(f" /{head(listing.query, QUERY_CELLS).rstrip()}{progress} ", ink.prefill))
        if listing.order != ORDERS[0] or listing.reversed:
            status.append(Segment(f" by {listing.order}{' ↑' if listing.reversed else ''} ", ink.done))
        if self.following and not self._board.over and len(listing) > self._page:
            status.append(Segment(" following ", ink.generating))
        elif listing.query or len(listing) > self._page:
            place = f"{listing.index(self._cursor) + 1:,} of " if self._cursor in listing else ""
            status.append(Segment(f" {place}{len(listing):,} ", ink.muted))
        return status

    def _type(self, query: str) -> None:
        self.typed = query
        self.listing.filter(query)
        self.listing.search(SEARCH_SLICE_S)
        self.update()
        if self.listing.searched < 1:
            self._searcher.resume()

    def _search(self) -> None:
        self.listing.search(SEARCH_SLICE_S)
        if self.listing.searched == 1:
            self._searcher.pause()

    def _go_to(self, index: int) -> None:
        self.following, self._chosen = False, True
        self._place_cursor(index)
        if self.size.height:
            index = self.listing.index(self._cursor)
            self._scroll_rows_to(min(max(self._top, index - self._page + 1), index))
        self.redraw()

    def _place_cursor(self, index: int) -> None:
        if (
            self.listing
            and (number := self.listing[min(max(index, 0), len(self.listing) - 1)]) != self._cursor
        ):
            self._cursor = number
            self.post_message(self.Selected())

    def _scroll_rows_to(self, top: int) -> None:
        top = max(0, min(top, len(self.listing) - self._page))
        if top != self.scroll_y:
            self._scrolling = True
            self.scroll_target_y = self.scroll_y = top
            self._scrolling = False
