"""The panel under the table, which shows a view, and the line that says what the engine is doing."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from rich.segment import Segment
from rich.style import Style
from textual import events

from treadle_tui.dashboard.canvas import Canvas
from treadle_tui.dashboard.drawing import Line, box, fit, head, length, side_by_side, spread
from treadle_tui.dashboard.palette import Palettes
from treadle_tui.job import Job
from treadle_tui.session import Session
from treadle_tui.text import visible

if TYPE_CHECKING:
    from treadle_tui.dashboard.views.view import View

# Each view's module.
VIEWS = {"step": "step", "events": "step", "tokens": "tokens", "drafts": "drafts", "cache": "cache"}
VIEWS |= {"prompt": "tokens", "chat": "chat"}
TWO_VIEWS_FROM = 170  # columns
WHEEL_LINES = 3
WELCOME = (
    "Type a prompt below. Each one becomes a row above, and you can send the next while it streams.\n\n"
    "ctrl+o changes the sampling, the system prompt or the number of samples. "
    "After esc, 3 shows why the model chose each token, and ? lists every key."
)
_REVERSED = Style(reverse=True)


class Panel(Canvas):
    """Where there is room, the step stands beside the chosen view."""

    def __init__(self, session: Session, palettes: Palettes, selected: Callable[[], Job]):
        super().__init__()
        self.shown: str | None = None
        self.active = False  # whether the arrows are its, and not the table's
        self.on_tab: Callable[[str], None] = lambda _: None
        self._session, self._ink, self._selected = session, palettes.plain, selected
        self._views: dict[str, View] = {}
        self._top: int | None = None  # None is the start, or the end of a view that grows
        self._scrolled_in: object = None
        self._drawn_top = self._last_top = 0
        self._tab_ends: list[int] = []

    def view(self, name: str) -> "View":
        if name not in self._views:
            module = import_module(f"treadle_tui.dashboard.views.{VIEWS[name]}")
            self._views[name] = getattr(module, f"{name.title()}View")()
        return self._views[name]

    def scroll_lines(self, lines: int) -> None:
        self._top = self._drawn_top = min(max(self._drawn_top + lines, 0), self._last_top)
        if self.shown and self.view(self.shown).grows and self._top == self._last_top:
            self._top = None
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        if not self.shown or width < 20 or height < 3:
            return [fit([], width, self._ink)] * height
        if width < TWO_VIEWS_FROM or self.shown == "chat":
            return self._main(self.shown, width, height)
        other, side = "events" if self.shown == "step" else "step", width * 2 // 5
        body = (self._lines(other, side, height) + [[]] * height)[: height - 2]
        beside = box([Segment(other, self._ink.strong)], [], body, side, self._ink)
        return side_by_side(self._main(self.shown, width - side, height), beside)

    def on_click(self, event: events.Click) -> None:
        if event.y == 0:
            for name, end in zip(VIEWS, self._tab_ends, strict=False):
                if event.x < end:
                    self.on_tab(name)
                    break

    def on_mouse_scroll_down(self) -> None:
        self.scroll_lines(WHEEL_LINES)

    def on_mouse_scroll_up(self) -> None:
        self.scroll_lines(-WHEEL_LINES)

    def _main(self, name: str, width: int, height: int) -> list[Line]:
        ink, lines, room = self._ink, self._lines(name, width, height), height - 2
        if (subject := (name, self._session.board.total and self._selected().number)) != self._scrolled_in:
            self._scrolled_in, self._top = subject, None
        self._last_top = max(0, len(lines) - room)
        resting = self._last_top if self.view(name).grows else 0
        top = self._drawn_top = resting if self._top is None else min(self._top, self._last_top)
        tabs: Line = []
        self._tab_ends = []
        for key, each in enumerate(VIEWS, 1):
            if each == name:
                tabs.append(Segment(f" {key} {each} ", (ink.brand if self.active else ink.done) + _REVERSED))
            else:
                tabs += [Segment(f" {key}", ink.done), Segment(f" {each} ", ink.muted)]
            self._tab_ends.append(length(tabs) + 3)
        more = [Segment("↑" * (top > 0) + "↓" * (top < self._last_top), ink.brand)] if self._last_top else []
        return box(
            tabs,
            more,
            (lines[top : top + room] + [[]] * room)[:room],
            width,
            ink,
            ink.done if self.active else None,
        )

    def _lines(self, name: str, width: int, height: int) -> list[Line]:
        from treadle_tui.dashboard.views.view import Scene

        board, debugger, view = self._session.board, self._session.debugger, self.view(name)
        scene = Scene(board, debugger, self._selected(), self._ink, width - 4, height - 2)
        if not board.total:
            return scene.say(WELCOME if self._session.chat else "There are no jobs yet.")
        if view.needs_engine and (debugger.unavailable or not board.ready):
            return scene.say(debugger.unavailable or "The model is loading.")
        return view.lines(scene)


class Status(Canvas):
    def __init__(self, session: Session, palettes: Palettes):
        super().__init__()
        self._session, self._ink = session, palettes.band

    def draw(self, width: int, height: int) -> list[Line]:
        debugger, board, ink = self._session.debugger, self._session.board, self._ink
        last = debugger.history.last_number
        if halted := debugger.halted:
            state, style = "HALTED", ink.prefill
            words = f"after step {last:,}" if last else "before the first step"
            words += "" if halted.reason in {"paused", "stepped"} else f": {visible(halted.reason)}"
        elif board.over or not board.ready:
            state, style, words = (
                "IDLE",
                ink.muted,
                "no job is left" if board.ready else "the model is loading",
            )
        else:
            state, style = "RUNNING", ink.generating
            words = f"until job {debugger.until.job} does something" if debugger.until else f"step {last:,}"
        if debugger.looking_at and (step := debugger.step_in_view):
            words = f"looking back at step {step.stepped.step:,} of {last:,}; ] goes forward"
        left = [Segment(f" {state} ", style + _REVERSED + Style(bold=True)), Segment(f" {words}", ink.strong)]
        points = "  ".join(f"● {each}" for each in debugger.breakpoints)
        room = max(0, width - length(left) - 2)
        if len(points) > room and points:
            points = f"● {len(debugger.breakpoints)}"
        right = [Segment(f" {head(points, len(points) + 1)}", ink.error)] if points else []
        return [fit(spread(left, right, width, ink), width, ink)]
