"""The dashboard: its widgets, the way of its keys, and its frame clock."""

import asyncio
import gc
import inspect
import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar

from rich.traceback import Traceback
from textual import events
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.markup import escape
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Static

from treadle.errors import OptionError, TreadleError
from treadle_tui.dashboard.actions import GROUPS
from treadle_tui.dashboard.charts import Charts
from treadle_tui.dashboard.details import Details
from treadle_tui.dashboard.footer import Footer, Question
from treadle_tui.dashboard.header import Header
from treadle_tui.dashboard.help import Help
from treadle_tui.dashboard.keys import footer_mode, pages_an_empty_list, taker
from treadle_tui.dashboard.palette import LIGHT_THEME, THEME, Palettes
from treadle_tui.dashboard.panel import Panel, Status
from treadle_tui.dashboard.table import JobTable
from treadle_tui.job import Job
from treadle_tui.session import Session
from treadle_tui.terminal import Interruption
from treadle_tui.text import visible

if TYPE_CHECKING:
    from treadle_tui.dashboard.debugging import Debugging
    from treadle_tui.dashboard.talking import Talking

# The engine shares its cores with the screen, so frames come less often when they cost more.
CPU_SHARE = 0.03
SHORTEST_FRAME_S = 1 / 8
LONGEST_FRAME_S = 1 / 3
FRAME_SMOOTHING = 0.2
# After a key that the engine answers, the run is looked at this often, for this long.
ANSWER_POLL_S, ANSWER_WAIT_S = 0.015, 1.0
TALL_FROM = 40  # lines


class Dashboard(App[None]):
    TITLE = "treadle"
    CSS_PATH = "app.tcss"
    AUTO_FOCUS = "JobTable, VerticalScroll"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", priority=True)]

    def __init__(
        self, session: Session, interruption: Interruption, notice: str = "", chatting: bool = False
    ):
        super().__init__()
        self.HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (130, "-wide")]
        self.VERTICAL_BREAKPOINTS = [(0, "-short"), (TALL_FROM, "-tall")]
        self.register_theme(THEME)
        self.register_theme(LIGHT_THEME)
        theme = LIGHT_THEME if os.environ.get("TREADLE_THEME") == "light" else THEME
        self.theme = theme.name
        self.animation_level = "none"
        self.session = session
        self._interruption = interruption
        self._notice = Static(Content(visible(notice)), id="notice") if notice else None
        self._chatting = chatting
        self._palettes = palettes = Palettes(theme)
        self.header = Header(session.board, palettes)
        self.charts = Charts(session.board, palettes)
        self.table: JobTable = JobTable(session.board, palettes, session.debugger.changes)
        self.status = Status(session, palettes)
        self.panel = Panel(session, palettes, lambda: self.table.selected)
        self.details = Details(session.board, palettes)
        self.footer = Footer(palettes, lambda: self.table.typed, partial(footer_mode, self))
        self.table.on_open, self.panel.on_tab = partial(self._show_details, True), self.show_view
        self.panel.shown = "chat" if chatting else "step" if session.debugger.halting else None
        if chatting:
            self.table.listing.sort("number")
        self.details_open = self.writing = False
        self._charts_wanted: bool | None = None  # until their key is pressed, they show if there is room
        self._lines = 0
        self._halts_seen = 0
        self._key_at = 0.0
        self._arranged: object = None
        self._arrange()

    @cached_property
    def debugging(self) -> "Debugging":
        from treadle_tui.dashboard.debugging import Debugging

        return Debugging(self)

    @cached_property
    def talking(self) -> "Talking":
        from treadle_tui.dashboard.talking import Talking

        return Talking(self)

    @property
    def job(self) -> Job:
        if not self.session.board.total:
            raise OptionError("there is no job yet")
        return self.table.selected

    def compose(self) -> ComposeResult:
        widgets = self.header, self.charts, self._notice, self.table, self.status, self.panel, self.details
        yield from (widget for widget in (*widgets, self.footer) if widget is not None)

    async def on_mount(self) -> None:
        self._awaiting = self.set_interval(ANSWER_POLL_S, self._await_answer, pause=True)
        self.call_after_refresh(self.run_worker, self._run_frames)
        if self._chatting:
            await self.talking.write()

    def on_resize(self, event: events.Resize) -> None:
        self._lines = event.size.height
        self._arrange()

    async def on_event(self, event: events.Event) -> None:
        """Keys are taken here, in order. In a widget, those typed behind would have gone elsewhere."""
        if isinstance(event, events.Key | events.Paste) and not event.is_forwarded and self._uncovered:
            self.footer.say("")
            if run := taker(self, event):
                await self._perform(run)
                return
            self.footer.redraw()
        elif pages_an_empty_list(self, event):
            return
        await super().on_event(event)

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        for group, actions in GROUPS.items():
            for action in actions:
                if action.run:
                    run = partial(self._perform, partial(action.run, self))
                    yield SystemCommand(f"{group}: {action.text}", f"key: {escape(action.label)}", run)

    def take_events(self) -> None:
        """Brings the screen up to date with the run."""
        self.session.update()
        debugger = self.session.debugger
        if self._interruption.requested or self.session.board.failure:
            self.exit()
        elif self._uncovered:  # a change beneath a dialog repaints the whole screen
            if debugger.halted and debugger.halts != self._halts_seen:
                self._halts_seen = debugger.halts
                if debugger.halted.culprit:
                    self.table.select(debugger.halted.culprit)
                if debugger.halted.reason != "stepped" and self.panel.shown is None:
                    self.panel.shown = "step"
            self._redraw()

    def attempt(self, run: Callable[[], object]) -> object:
        """Runs an action, and shows its outcome or why it cannot be done."""
        try:
            return run()
        except TreadleError as error:
            self.footer.say(str(error), bad=True)
            return None
        finally:
            self._key_at = time.perf_counter()
            self._awaiting.resume()
            self._redraw()

    def ask(self, label: str, hint: str, answer: Callable[[str], object], text: str = "") -> None:
        self.footer.question = Question(label, hint, answer, text)

    def choose(self, choices: Sequence[tuple[str, Callable[[], object], str]], question: str) -> None:
        commands = [(name, partial(self._perform, run), escape(about)) for name, run, about in choices]
        self.search_commands(commands, question)

    def show_view(self, name: str) -> None:
        self.panel.shown, self.panel.active = name, name == "tokens" and not self.writing
        if name not in {"step", "events"}:
            self.table.pin()
        self._show_details(False)

    def swap_focus(self) -> None:
        self.panel.active = bool(self.panel.shown) and not self.panel.active

    def set_writing(self, writing: bool) -> None:
        self.writing, self.panel.active = writing, False
        self._show_details(False)

    def go_back(self) -> None:
        if self.details_open:
            self._show_details(False)
        else:
            self.panel.shown, self.panel.active = None, False

    def start_filter(self) -> None:
        self.set_writing(False)
        self.table.typed = self.table.listing.query

    def toggle_charts(self) -> None:
        self._charts_wanted = not self.charts.display

    def toggle_theme(self) -> None:
        theme = LIGHT_THEME if self.theme == THEME.name else THEME
        self.theme = theme.name
        self._palettes.switch(theme)

    def show_help(self) -> None:
        self.push_screen(Help())

    def cancel_job(self) -> None:
        if job := self._target():
            self.session.run.cancel(job.number)

    def pause_job(self) -> None:
        if job := self._target():
            run = self.session.run
            (run.resume if job.stage == "paused" else run.pause)(job.number)

    def on_job_table_selected(self) -> None:
        self._redraw()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        """A click can move the focus into the prompt box, or out of it."""
        if self._uncovered and (writing := self.focused is self._box is not None) != self.writing:
            self.writing = writing
            self._redraw()

    def action_close_details(self) -> None:
        self._show_details(False)

    def action_select(self, rows: int) -> None:
        self.table.action_move(rows)

    @property
    def _uncovered(self) -> bool:
        return len(self.screen_stack) == 1

    @property
    def _box(self) -> Widget | None:
        return self.talking.box if "talking" in vars(self) else None

    async def _perform(self, run: Callable[[], object]) -> None:
        if inspect.isawaitable(outcome := self.attempt(run)):
            try:
                await outcome
            except TreadleError as error:
                self.footer.say(str(error), bad=True)
            self._redraw()

    def _redraw(self) -> None:
        self._arrange()
        self.table.update()
        for canvas in (self.header, self.charts, self.status, self.panel, self.footer):
            if canvas.display:
                canvas.redraw()
        if self.details_open:
            self.details.show(self.table.selected)
        if self._box and self._box.display:
            self.talking.update()

    def _arrange(self) -> None:
        """Details or a view take most of a short terminal, and the lower part of a tall one."""
        debugger, tall, details = self.session.debugger, self._lines >= TALL_FROM, self.details_open
        shown = None if details else self.panel.shown
        crowded = not tall and bool(details or shown)
        most_rows = (self._lines - 8) * (2 if shown == "chat" else 3) // 8
        rows = 1 + max(1, min(self.session.board.total, most_rows)) if shown else None
        debugging = bool(debugger.halted or debugger.halting or debugger.breakpoints or debugger.until)
        charts = not crowded and (tall and not shown if self._charts_wanted is None else self._charts_wanted)
        box = self.writing or (shown == "chat" and self._chatting)
        layout = (tall, details, shown, rows, debugging, charts, box, self._box)
        if layout == self._arranged:
            return
        self._arranged = layout
        self.header.styles.height = 1 if crowded else 7 if tall else 5
        self.charts.display = charts
        self.table.display = tall or not details
        self.table.styles.height = rows or "1fr"
        self.status.display = debugging or shown not in {None, "chat"}
        self.panel.display, self.details.display = bool(shown), details
        if self._notice:
            self._notice.display = not shown
        if self._box:
            self._box.display = box

    def _show_details(self, shown: bool) -> None:
        self.details_open = shown
        self._redraw()
        focus = self.details.output if shown else self._box if self.writing else self.table
        self.table.screen.set_focus(focus, scroll_visible=False)

    def _target(self) -> Job | None:
        """The unfinished job that a key acts on. One that cannot be seen is only brought into view."""
        seen = self.details_open or self.table.reveal()
        return self.job if seen and not self.job.result else None

    def _await_answer(self) -> None:
        debugger = self.session.debugger
        if not debugger.answer_due or time.perf_counter() - self._key_at > ANSWER_WAIT_S:
            self._awaiting.pause()
            return
        answers = debugger.answers
        self.session.update()
        if debugger.answers != answers:
            self.take_events()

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
