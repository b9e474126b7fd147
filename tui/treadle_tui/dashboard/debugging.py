"""What the debugger's keys do."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from treadle.commands import Breakpoint
from treadle.errors import OptionError
from treadle_tui.dashboard.views.tokens import TokensView

if TYPE_CHECKING:
    from treadle_tui.dashboard.app import Dashboard

BREAKPOINT_HINT = "[JOB:] start first-token end text=RE prob<0.1 reject preempt slow>200"
LINE_KEYS = {"up": -1, "k": -1, "down": 1, "j": 1}
ALL_THE_WAY = 10**9


class Debugging:
    def __init__(self, app: "Dashboard"):
        self._app = app
        self._board = app.session.board
        self._debugger = app.session.debugger

    def toggle(self) -> None:
        if self._debugger.halted:
            self.go()
        else:
            self._debugger.halt()

    def go(self) -> None:
        self._debugger.go()

    def step(self) -> None:
        """A running engine is halted first."""
        if self._debugger.halted or self._debugger.halting:
            self._step(1)
        else:
            self._debugger.halt()

    def ask_steps(self) -> None:
        self._app.ask("steps", "how many", lambda text: self._step(_count(text)))

    def until(self) -> None:
        if (job := self._app.job).result:
            raise OptionError(f"job {job.number} has ended")
        self._app.table.select(job.number)
        self._debugger.go(until=Breakpoint("change", job.number))

    def look(self, steps: int) -> None:
        self._debugger.look(steps)
        if self._app.panel.shown not in {"step", "events"}:
            self._app.show_view("step")

    def ask_breakpoint(self) -> None:
        self._app.ask("break", BREAKPOINT_HINT, self._toggle_breakpoint)

    def clear_breakpoints(self) -> None:
        self._debugger.set_breakpoints([])
        self._app.footer.say("no breakpoints")

    def toggle_drafts(self) -> None:
        self._debugger.configure(drafts=not self._debugger.drafting)
        self._app.footer.say(f"drafting is {'on' if self._debugger.drafting else 'off'}")

    def ask_batch_limit(self) -> None:
        now = f"; it is {self._board.ready.max_batch}" if self._board.ready else ""
        self._app.ask("batch limit", f"the most jobs that run at once{now}", self._set_batch_limit)

    def tokens(self) -> TokensView:
        if self._app.panel.shown != "tokens":
            self._app.show_view("tokens")
        view = self._app.panel.view("tokens")
        assert isinstance(view, TokensView)
        return view

    def move(self, places: int) -> None:
        self.tokens().move(places)

    def seek(self, direction: int) -> None:
        if not self.tokens().seek_unlikely(direction):
            self._app.footer.say(f"no {'later' if direction > 0 else 'earlier'} token is below 10%")

    def recolour(self) -> None:
        self.tokens().by_origin ^= True

    def scroll(self, key: str) -> bool:
        """Whether the key is one that moves within the view."""
        panel = self._app.panel
        line = LINE_KEYS.get(key, 0)
        page = {"pageup": -1, "pagedown": 1}.get(key, 0)
        end = {"home": -1, "g": -1, "end": 1, "G": 1}.get(key, 0)
        if panel.shown != "tokens":
            panel.scroll_lines(line + page * (panel.size.height - 3) + end * ALL_THE_WAY)
        elif line:
            self.tokens().choose(line)
        elif page:
            self.tokens().move_lines(page)
        elif end:
            self.move(end * ALL_THE_WAY)
        return bool(line or page or end)

    def _step(self, count: int) -> None:
        if self._board.over:
            raise OptionError("no job is left to step through; i types a prompt")
        self._debugger.step(count)

    def _toggle_breakpoint(self, text: str) -> None:
        point, points = Breakpoint.parse(text.strip()), self._debugger.breakpoints
        self._debugger.set_breakpoints(
            [each for each in points if each != point] if point in points else [*points, point]
        )
        if point in points:
            self._app.footer.say(f"removed the breakpoint {point}")

    def _set_batch_limit(self, text: str) -> None:
        self._debugger.configure(max_batch=(limit := _count(text)))
        if self._board.ready:
            self._board.ready = replace(self._board.ready, max_batch=limit)
        self._app.footer.say(f"at most {limit:,} at once; the running jobs go on")


def _count(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 10 and int(text)):
        raise OptionError("expected a whole number, 1 or more")
    return int(text)
