"""Carries out a plan: claims its files, starts the engine, shows the run and winds it up."""

import gc
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Literal

from treadle.runs.output import OutputFile
from treadle.worker import Worker
from treadle_tui import terminal
from treadle_tui.plan import Plan, extra_columns_note
from treadle_tui.session import ExitStatus, Session
from treadle_tui.terminal import Interruption

Mode = Literal["dashboard", "lines", "print", "quiet"]
View = Callable[[Session, Interruption], None]

# After each step the engine waits up to this long for the GIL, if the screen is being drawn.
SWITCH_INTERVAL_S = 0.0002


def launch(plan: Plan, mode: Mode) -> ExitStatus:
    if mode == "dashboard" and not terminal.claim_for_dashboard():
        mode = "lines"
    show = _view(mode, plan)
    with ExitStack() as stack:
        interruption = stack.enter_context(Interruption())
        results, report = (
            stack.enter_context(OutputFile(path, plan.overwrite)) if path else None
            for path in (plan.output, plan.report)
        )
        if mode != "quiet":
            plan.announce()
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        worker = Worker(plan.model, plan.options, results.append if results else None)
        stack.callback(worker.close)
        session = Session(worker, plan.model, plan.requests)
        gc.freeze()  # spares every later collection, on the engine's thread too, a walk over all this
        try:
            show(session, interruption)
        except BrokenPipeError:  # as after `| head`
            terminal.discard(terminal.STDOUT)
        finally:
            session.close()
            _wind_up(session, mode, results, report)
    return session.exit_status


def _view(mode: Mode, plan: Plan) -> View:
    # Each import takes a good part of the second that the first screen has.
    if mode == "dashboard":
        from treadle_tui.dashboard.app import show_dashboard

        return partial(show_dashboard, notice=extra_columns_note(plan.prompt_sets))
    from treadle_tui.plain import PLAIN_VIEWS

    return PLAIN_VIEWS[mode]().show


def _wind_up(session: Session, mode: Mode, results: OutputFile | None, report: OutputFile | None) -> None:
    from treadle_tui.summary import print_errors, print_summary

    board = session.board
    if board.finished:
        figures = session.tally.report()
        if report:
            report.write_document(figures)
        if mode == "dashboard":
            print_errors(board)
        if mode != "quiet":
            print_summary(board, figures, {"results": results, "report": report})
    elif mode != "quiet" and not board.failure:
        terminal.tell("Stopped before any job had finished.")
    if board.failure:
        terminal.complain(board.failure.message)
