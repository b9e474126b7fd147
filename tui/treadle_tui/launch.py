"""Carries out a plan: claims its files, starts the engine, shows the run and winds it up."""

import itertools
import sys
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import OptionError
from treadle.runs import home
from treadle.runs.output import OutputFile
from treadle.runs.report import Questions, Report, look_up
from treadle.runs.results import ResultsFile
from treadle.runs.resume import Ledger, run_settings
from treadle.runs.run import Run
from treadle_tui import terminal
from treadle_tui.board import Board
from treadle_tui.plan import Plan, extra_columns_note
from treadle_tui.session import ExitStatus, Session
from treadle_tui.terminal import Interruption
from treadle_tui.text import counted, visible
from treadle_tui.watching import Mode, Watching

ERRORS_LISTED = 10


@dataclass(frozen=True)
class Outputs:
    """What a run is to leave behind."""

    results: Path | None
    report: Path | None
    html: Path | None
    questions: Questions
    overwrite: bool
    retry_errors: bool


def launch(plan: Plan, outputs: Outputs, watching: Watching) -> ExitStatus:
    mode = watching.mode
    for column in outputs.questions.by:
        if all(look_up(entry.request.meta, column) is None for entry in plan.entries):
            columns = extra_columns_note(plan.prompt_sets) or "there are no extra columns"
            raise OptionError(f"--by: no prompt has `{column}`; {columns}")
    settings = run_settings(plan.options, plan.defaults, plan.load)
    with ExitStack() as stack:
        file = stack.enter_context(_results_file(plan, outputs, settings, watching.chatting))
        one_sitting = watching.chatting and not outputs.results  # the next chat gets a file of its own
        ledger = Ledger(file, plan.tickets, plan.load, settings, outputs.retry_errors, one_sitting)
        stack.callback(ledger.close)
        if not (has_work := ledger.done < len(ledger.tickets) or watching.chatting):
            ledger.check_model_name(plan.model)
        report, html = (
            stack.enter_context(OutputFile(path, outputs.overwrite, ledger.run_id)) if path else None
            for path in (outputs.report, outputs.html)
        )
        if mode != "quiet" and not watching.chatting:
            plan.announce()
            _announce_resume(ledger)
        if not outputs.results:
            terminal.tell(f"results go to {file.path}")
        interruption = stack.enter_context(Interruption())
        session = None
        try:
            if has_work:
                show = watching.view(extra_columns_note(plan.prompt_sets))
                run = Run(plan.destination.source(plan.model, plan.options), ledger)
                session = Session(run, plan.model or plan.destination.url or "", plan.defaults)
                watching.watch(session, plan.options, show, interruption)
        finally:
            if not outputs.results and (one_sitting or ledger.done == len(ledger.tickets)):
                home.mark_finished(file)
            if session and mode == "dashboard":
                _list_errors(session.board)
            failure = session and session.board.failure
            try:
                if not (failure and ledger.done == ledger.resumed):
                    _wind_up(ledger, outputs.questions, report, html, mode)
            finally:
                if failure:
                    terminal.complain(failure.message)
        if session:
            return session.exit_status
        failed = any(ledger.read(job).error for job in range(1, ledger.done + 1))
        return ExitStatus.SOME_FAILED if failed else ExitStatus.FINISHED


def _results_file(
    plan: Plan, outputs: Outputs, settings: dict[str, Any], afresh: bool
) -> AbstractContextManager[ResultsFile]:
    if outputs.results:
        return ResultsFile(outputs.results, outputs.overwrite)
    command = home.fingerprint(plan.model + (plan.destination.url or ""), settings, plan.tickets)
    name = plan.prompt_sets[0].name if plan.prompt_sets else "chat"
    return home.file_at_home(
        name, command, afresh=afresh or outputs.overwrite, finished_too=outputs.retry_errors
    )


def _announce_resume(ledger: Ledger) -> None:
    name, left = ledger.file.name, len(ledger.tickets) - ledger.done
    if not left:
        terminal.tell(
            f"{name} already has every job; --overwrite starts again, --retry-errors reruns failures"
        )
    elif ledger.done:
        terminal.tell(f"resuming {name}: {counted(ledger.done, 'job')} done, {left:,} to go")
    if ledger.strays:
        terminal.tell(
            f"{name} also has {counted(ledger.strays, 'result')} of other jobs, kept in it and in the report"
        )


def _list_errors(board: Board) -> None:
    failed = (number for number in range(1, board.total + 1) if board.stage_of[number] == "error")
    for number in itertools.islice(failed, ERRORS_LISTED):
        terminal.complain(visible(board.job(number).error or ""))
    if (more := board.stages["error"] - ERRORS_LISTED) > 0:
        terminal.complain(f"and {counted(more, 'more error')}")


def _wind_up(
    ledger: Ledger, questions: Questions, report: OutputFile | None, html: OutputFile | None, mode: Mode
) -> None:
    file, left = ledger.file, len(ledger.tickets) - ledger.done
    if file.empty:
        if mode != "quiet":
            terminal.tell("Stopped before any job had finished.")
        return
    if mode == "quiet" and not (report or html):
        return
    from treadle_tui.report.command import publish

    publish({file.name: Report(file, questions)}, None, report, html, None if mode == "quiet" else sys.stderr)
    if mode != "quiet":
        written = {"results": file.path} | {
            name: each.path for name, each in (("report", report), ("page", html)) if each
        }
        terminal.tell("\n".join(f"{name}: {path}" for name, path in written.items()))
        if left:
            terminal.tell(
                f"{counted(left, 'job')} not finished.{' The same command resumes.' * ledger.resumable}"
            )
