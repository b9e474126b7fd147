"""How a run is shown, and whether it starts under the debugger."""

import gc
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, Self

from treadle.commands import Breakpoint, Go, SetBreakpoints
from treadle.errors import OptionError
from treadle.options import Options
from treadle_tui import terminal
from treadle_tui.session import Session
from treadle_tui.terminal import Interruption

if TYPE_CHECKING:
    from treadle_tui.dashboard.app import Dashboard

Mode = Literal["dashboard", "lines", "print", "step", "quiet"]
View = Callable[[Session, Interruption], None]

# After each step the engine waits up to this long for the GIL, if the screen is being drawn.
SWITCH_INTERVAL_S = 0.0002
UNSEEN_POLL_S = 0.3


@dataclass(frozen=True)
class Watching:
    mode: Mode  # here "step" is JSON lines
    breakpoints: Sequence[Breakpoint] = ()
    halted: bool = False
    chatting: bool = False

    @classmethod
    def chosen(
        cls, ui: Mode, breaks: Sequence[str] | None, *, halted: bool = False, chatting: bool = False
    ) -> Self:
        """Call it after any prompts have been read from standard input."""
        breakpoints, halted = [Breakpoint.parse(each) for each in breaks or ()], halted or ui == "step"
        debugging = halted or bool(breakpoints)
        if ui not in {"dashboard", "step"}:
            if debugging:
                raise OptionError(f"with --ui {ui} nothing could end a halt; use dashboard or step")
        elif terminal.claim_for_dashboard():
            ui = "dashboard"
        else:
            ui = "step" if debugging else "lines"
        if chatting and ui != "dashboard":
            raise OptionError(
                "chat needs a terminal and its dashboard; `treadle run -` reads prompts from a pipe"
            )
        return cls(ui, breakpoints, halted, chatting)

    def view(self, notice: str = "") -> View:
        # Each import takes a good part of the second that the first screen has.
        if self.mode == "dashboard":
            from treadle_tui.dashboard.app import Dashboard

            return partial(_show_dashboard, partial(Dashboard, notice=notice, chatting=self.chatting))
        if self.mode == "step":
            from treadle_tui.stepping import show_steps

            return show_steps
        from treadle_tui.plain import PLAIN_VIEWS

        return PLAIN_VIEWS[self.mode]().show

    def watch(self, session: Session, options: Options, show: View, interruption: Interruption) -> None:
        """Starts the session, shows it, and closes it."""
        session.debugger.drafting = options.draft != "off"
        if self.breakpoints:
            session.debugger.set_breakpoints(self.breakpoints)
        if self.halted:
            session.debugger.halt()
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        session.run.start()
        gc.freeze()  # spares every later collection, on the engine's thread too, a walk over all this
        try:
            show(session, interruption)
        except BrokenPipeError:  # as after `| head`
            terminal.discard(terminal.STDOUT)
            session.on_events = lambda _: None
        finally:
            session.close()


def _show_dashboard(
    make: Callable[[Session, Interruption], "Dashboard"], session: Session, interruption: Interruption
) -> None:
    dashboard = make(session, interruption)
    dashboard.run()
    if dashboard.return_code:
        # A fault in drawing must not cost the night's work. The board may be wrong now, so it is left alone.
        terminal.tell("The dashboard has failed. The run goes on without it.")
        session.run.debug(SetBreakpoints([]))
        session.run.debug(Go())
        for number in range(1, session.board.total + 1):  # nobody could resume a paused one
            session.run.resume(number)
        while not (interruption.requested or session.run.ended):
            time.sleep(UNSEEN_POLL_S)
            session.run.poll()
        raise SystemExit(dashboard.return_code)
