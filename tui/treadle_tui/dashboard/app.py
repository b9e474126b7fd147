"""The dashboard: its widgets, its keys and its frame clock."""

import asyncio
import time
from typing import ClassVar

from rich.traceback import Traceback
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Footer, Input, Static

from treadle_tui.dashboard.charts import Charts
from treadle_tui.dashboard.details import Details
from treadle_tui.dashboard.header import Header
from treadle_tui.dashboard.help import Help
from treadle_tui.dashboard.palette import THEME, Palettes
from treadle_tui.dashboard.table import JobTable
from treadle_tui.job import Job
from treadle_tui.session import Session
from treadle_tui.terminal import Interruption
from treadle_tui.text import visible

# The engine shares its cores with the screen, so frames come less often when they cost more.
CPU_SHARE = 0.03
SHORTEST_FRAME_S = 1 / 8
LONGEST_FRAME_S = 1 / 3
FRAME_SMOOTHING = 0.2


class FilterBox(Input):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "submit", "keep"),
        Binding("escape", "app.close_details", "clear"),
    ]

    def __init__(self) -> None:
        super().__init__(placeholder="a stage, running, done, or any text; ! negates")
        self.cursor_blink = False


class Dashboard(App[None]):
    TITLE = "treadle"
    CSS_PATH = "app.tcss"
    AUTO_FOCUS = "JobTable, VerticalScroll"
    ENABLE_COMMAND_PALETTE: ClassVar[bool] = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("p", "pause", "pause"),
        Binding("x", "cancel", "cancel"),
        Binding("v", "charts", show=False),
        Binding("escape", "close_details", show=False),
        Binding("question_mark,f1", "help", "help"),
        Binding("q", "quit", "quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, session: Session, interruption: Interruption, notice: str = ""):
        super().__init__()
        self.HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (130, "-wide")]
        self.VERTICAL_BREAKPOINTS = [(0, "-short"), (40, "-tall")]
        self.register_theme(THEME)
        self.theme = THEME.name
        self.animation_level = "none"
        self._session = session
        self._interruption = interruption
        self._notice = notice
        palettes = Palettes(THEME)
        self.header = Header(session.board, palettes)
        self.charts = Charts(session.board, palettes)
        self.filter_box = FilterBox()
        self.table = JobTable(session.board, palettes)
        self.details = Details(session.board, palettes)

    def compose(self) -> ComposeResult:
        yield self.header
        yield self.charts
        if self._notice:
            yield Static(Content(visible(self._notice)), id="notice")
        yield self.table
        yield self.details
        yield self.filter_box
        yield Footer()

    def on_mount(self) -> None:
        self.call_after_refresh(self.run_worker, self._run_frames)

    def take_events(self) -> None:
        """Brings the screen up to date with the run."""
        self._session.update()
        if self._interruption.requested or self._session.board.failure:
            self.exit()
        elif not isinstance(self.screen, Help):  # a change beneath a dialog repaints the whole screen
            self.header.redraw()
            self.charts.redraw()
            self.table.update()
            self._update_details()

    def on_job_table_selected(self) -> None:
        self._update_details()

    def on_job_table_opened(self) -> None:
        self.screen.add_class("-details")
        self._update_details()
        self.details.output.focus()

    def action_close_details(self) -> None:
        if not self.screen.has_class("-details"):
            self.filter_box.value = ""
        self.screen.remove_class("-details", "-filtering")
        self.table.focus()

    def action_filter(self) -> None:
        self.screen.remove_class("-details")
        self.screen.add_class("-filtering")
        self.filter_box.focus()

    def on_input_changed(self, event: Input.Changed) -> None:
        self.table.filter(event.value)

    def on_input_submitted(self) -> None:
        self.screen.remove_class("-filtering")
        self.table.focus()

    def action_charts(self) -> None:
        self.screen.toggle_class("-other-charts")

    def action_select(self, rows: int) -> None:
        self.table.action_move(rows)

    def action_cancel(self) -> None:
        if job := self._target():
            self._session.run.cancel(job.number)

    def action_pause(self) -> None:
        if job := self._target():
            run = self._session.run
            (run.resume if job.stage == "paused" else run.pause)(job.number)

    def action_help(self) -> None:
        self.push_screen(Help())

    def _target(self) -> Job | None:
        """The unfinished job that a key acts on. One that cannot be seen is only brought into view."""
        seen = self.screen.has_class("-details") or self.table.reveal()
        return self.table.selected if seen and not self.table.selected.result else None

    def _update_details(self) -> None:
        if self.screen.has_class("-details"):
            self.details.show(self.table.selected)

    async def _run_frames(self) -> None:
        frame_s, cpu = SHORTEST_FRAME_S, time.thread_time()
        while self.is_running:
            self.take_events()
            await asyncio.sleep(frame_s)
            cpu, before = time.thread_time(), cpu
            frame_s += FRAME_SMOOTHING * ((cpu - before) / CPU_SHARE - frame_s)
            frame_s = min(max(frame_s, SHORTEST_FRAME_S), LONGEST_FRAME_S)

    def _fatal_error(self) -> None:
        # Textual's own traceback prints local variables, and so people's prompts.
        self.panic(Traceback(show_locals=False))


def show_dashboard(session: Session, interruption: Interruption, notice: str) -> None:
    dashboard = Dashboard(session, interruption, notice)
    dashboard.run()
    if dashboard.return_code:
        raise SystemExit(dashboard.return_code)
