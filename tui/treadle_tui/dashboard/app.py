"""The dashboard: its widgets, its keys and its frame clock."""

import asyncio
import gc
import time
from typing import ClassVar

from rich.traceback import Traceback
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Static

from treadle_tui.dashboard.charts import Charts
from treadle_tui.dashboard.details import Details
from treadle_tui.dashboard.footer import DETAILS_KEYS, TABLE_KEYS, Footer
from treadle_tui.dashboard.header import Header
from treadle_tui.dashboard.help import Help
from treadle_tui.dashboard.palette import THEME, Palettes
from treadle_tui.dashboard.table import JobTable
from treadle_tui.job import Job
from treadle_tui.session import Session
from treadle_tui.terminal import Interruption, tell
from treadle_tui.text import visible

# The engine shares its cores with the screen, so frames come less often when they cost more.
CPU_SHARE = 0.03
SHORTEST_FRAME_S = 1 / 8
LONGEST_FRAME_S = 1 / 3
FRAME_SMOOTHING = 0.2
TALL_FROM = 40  # lines


class Dashboard(App[None]):
    TITLE = "treadle"
    CSS_PATH = "app.tcss"
    AUTO_FOCUS = "JobTable, VerticalScroll"
    ENABLE_COMMAND_PALETTE: ClassVar[bool] = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("p", "pause"),
        Binding("x", "cancel"),
        Binding("v", "charts"),
        Binding("escape", "close_details"),
        Binding("question_mark,f1", "help"),
        Binding("q", "quit"),
        Binding("ctrl+c", "quit", priority=True),
    ]

    def __init__(self, session: Session, interruption: Interruption, notice: str = ""):
        super().__init__()
        self.HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (130, "-wide")]
        self.VERTICAL_BREAKPOINTS = [(0, "-short"), (TALL_FROM, "-tall")]
        self.register_theme(THEME)
        self.theme = THEME.name
        self.animation_level = "none"
        self._session = session
        self._interruption = interruption
        self._notice = notice
        palettes = Palettes(THEME)
        self.header = Header(session.board, palettes)
        self.charts = Charts(session.board, palettes)
        self.table = JobTable(session.board, palettes)
        self.details = Details(session.board, palettes)
        self.footer = Footer(palettes, lambda: self.table.typed)
        self.table.typing_changed = self.footer.redraw
        self._details_open = False
        self._charts_wanted: bool | None = None  # until their key is pressed, they show if there is room
        self._arrange(tall=False)

    def compose(self) -> ComposeResult:
        yield self.header
        yield self.charts
        if self._notice:
            yield Static(Content(visible(self._notice)), id="notice")
        yield self.table
        yield self.details
        yield self.footer

    def on_mount(self) -> None:
        self.call_after_refresh(self.run_worker, self._run_frames)

    def on_resize(self, event: events.Resize) -> None:
        self._arrange(event.size.height >= TALL_FROM)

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
        self._show_details(True)

    def action_close_details(self) -> None:
        self._show_details(False)

    def action_charts(self) -> None:
        self._charts_wanted = not self.charts.display
        self._arrange(self.size.height >= TALL_FROM)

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

    def _arrange(self, tall: bool) -> None:
        """Details take the whole of a short terminal, and the lower part of a tall one."""
        crowded = self._details_open and not tall
        self.header.styles.height = 1 if crowded else 7 if tall else 5
        self.charts.display = not crowded and (tall if self._charts_wanted is None else self._charts_wanted)
        self.table.display = not crowded
        self.details.display = self._details_open

    def _show_details(self, shown: bool) -> None:
        self._details_open = shown
        self._arrange(self.size.height >= TALL_FROM)
        self.footer.keys = DETAILS_KEYS if shown else TABLE_KEYS
        self.footer.redraw()
        self._update_details()
        self.screen.set_focus(self.details.output if shown else self.table, scroll_visible=False)

    def _target(self) -> Job | None:
        """The unfinished job that a key acts on. One that cannot be seen is only brought into view."""
        seen = self._details_open or self.table.reveal()
        return self.table.selected if seen and not self.table.selected.result else None

    def _update_details(self) -> None:
        if self._details_open:
            self.details.show(self.table.selected)

    async def _run_frames(self) -> None:
        gc.freeze()  # or a collection that walks the widgets delays some key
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
        # A fault in drawing must not cost the night's work. The board may be wrong now, so it is left alone.
        tell("The dashboard has failed. The run goes on without it.")
        while not (interruption.requested or session.run.ended):
            time.sleep(LONGEST_FRAME_S)
            session.run.poll()
        raise SystemExit(dashboard.return_code)
