"""The modes that write ordinary lines: `lines`, `print` and `quiet`."""

import sys
import time

import msgspec

from treadle.request import Request
from treadle.runs.report import ratio
from treadle_tui import terminal
from treadle_tui.board import Board
from treadle_tui.job import Job
from treadle_tui.session import Session
from treadle_tui.styles import styles_for
from treadle_tui.terminal import Interruption
from treadle_tui.text import (
    ABSENT,
    NO_TEMPLATE,
    bytes_done,
    clock,
    counted,
    draft_outcome,
    duration,
    rate,
    visible,
    whole,
)

# Sleeping and then polling spares the engine a thread switch at every step.
POLL_S = 0.1
LOGGED_STATUS_S = 5.0
BAR_CELLS = 16
EXCERPT_CHARACTERS = 60


class Quiet:
    """Writes only errors. The other modes add to it."""

    def show(self, session: Session, interruption: Interruption) -> None:
        board = session.board
        try:
            while not (board.over or interruption.requested):
                time.sleep(POLL_S)
                self._write_jobs(session.update(), board)
                self._write_status(board)
            self._write_jobs(session.close(), board)
        finally:
            self._clear_status()

    def _write_jobs(self, jobs: list[Job], board: Board) -> None:
        if jobs:
            self._clear_status()
        for job in jobs:
            if job.error:
                terminal.complain(visible(job.error))
            elif text := self._describe(job, board):
                print(text, flush=True)

    def _describe(self, job: Job, board: Board) -> str:
        return ""

    def _write_status(self, board: Board) -> None:
        pass

    def _clear_status(self) -> None:
        pass


class Lines(Quiet):
    """A line for each finished job, and the progress: in place on a terminal, otherwise now and then."""

    def __init__(self) -> None:
        self._out = styles_for(terminal.STDOUT)
        self._err = styles_for(terminal.STDERR)
        self._logged_at = time.perf_counter()
        self._told_of_raw_text = False

    def _describe(self, job: Job, board: Board) -> str:
        excerpt = job.text[:EXCERPT_CHARACTERS] + ("…" if len(job.text) > EXCERPT_CHARACTERS else "")
        return (
            f"{self._out.bold(f'{visible(job.name):<12}')} {self._out.cyan(f'{job.stage:<11}')} "
            f"{whole(job.told('new_tokens')):>5} tokens {rate(job.tokens_per_s):>5} tok/s  {visible(excerpt)}"
        )

    def _write_status(self, board: Board) -> None:
        now = time.perf_counter()
        if board.ready and not (board.ready.has_template or self._told_of_raw_text):
            self._told_of_raw_text = True
            self._clear_status()
            terminal.tell(NO_TEMPLATE)
        if self._err.does_styling:
            fraction, status = _status(board, now)
            line = f"{'━' * round(BAR_CELLS * fraction):─<{BAR_CELLS}} {status}"[: self._err.width - 1]
            print(f"\r{line}{self._err.clear_eol}", end="", file=sys.stderr, flush=True)
        elif now - self._logged_at >= LOGGED_STATUS_S and (board.finished < board.total or not board.ready):
            self._logged_at = now
            terminal.tell(_status(board, now)[1])

    def _clear_status(self) -> None:
        if self._err.does_styling:
            print(f"\r{self._err.clear_eol}", end="", file=sys.stderr, flush=True)


class Completions(Lines):
    """Each job's whole text, with its figures."""

    def _describe(self, job: Job, board: Board) -> str:
        queue, prefill, decode = map(duration, job.timings(time.perf_counter()))
        drafts = draft_outcome(job.accepted_draft_tokens, job.draft_tokens)
        if job.told("draft_tokens") is None:
            drafts = ABSENT
        figures = (
            f"{counted(job.told('new_tokens'), 'new token')}, {rate(job.tokens_per_s)} tok/s; "
            f"{counted(job.told('prompt_tokens'), 'prompt token')}, "
            f"{whole(job.told('cached_tokens'))} cached\n"
            f"queue {queue}, prefill {prefill}, decode {decode}; drafts {drafts}"
        )
        heading = self._out.bold(f"── {visible(job.name)} ── {job.stage}")
        text = job.text
        if isinstance(job.request, Request) and job.request.json_schema is not None:
            try:
                text = msgspec.json.format(text)
            except (ValueError, RecursionError):
                heading += self._out.red(" ── not valid JSON")
        return "\n".join([heading, visible(text, keep="\n\t"), self._out.cyan(figures), ""])


def _status(board: Board, now: float) -> tuple[float, str]:
    """How far the present stage has come, as a fraction and in words."""
    if not board.ready:
        if not (loading := board.loading):
            return 0.0, "opening the model"
        fraction = min(1.0, ratio(loading.done, loading.total) or 0.0)
        return fraction, f"{loading.stage}ing the model, {bytes_done(loading.done, loading.total)}"
    status = (
        f"{clock(board.elapsed(now))}  {board.finished:,}/{board.total:,} done, "
        f"{board.running} running, {rate(board.output_rate())} tok/s"
    )
    if (left := board.seconds_left()) is not None:
        status += f", about {clock(left + 1)} left"
    return ratio(board.finished, board.total) or 0.0, status


PLAIN_VIEWS = {"lines": Lines, "print": Completions, "quiet": Quiet}
