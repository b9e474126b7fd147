"""One run, as a front end holds it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Protocol

from treadle.runs.run import Run
from treadle_tui.board import Board
from treadle_tui.job import Job
from treadle_tui.run_board import RunBoard


class ExitStatus(IntEnum):
    FINISHED = 0
    SOME_FAILED = 1
    BAD_INPUT = 2
    INTERRUPTED = 130


class Feed(Protocol):
    """Where a session's events come from and its commands go: a `Run`, or a server's `Traffic`."""

    def poll(self) -> Sequence[Any]: ...

    def cancel(self, job: int) -> None: ...

    def pause(self, job: int) -> None: ...

    def resume(self, job: int) -> None: ...

    def start(self) -> None: ...

    def close(self) -> None: ...


class Session:
    run: Feed
    board: Board

    def __init__(self, run: Run, model: str):
        """Make it before the run starts."""
        self.run = run
        self.board = RunBoard(model, run)

    def update(self) -> list[Job]:
        """Takes in what has happened since the last call, and returns the jobs that finished."""
        return self.board.fold(self.run.poll())

    def close(self) -> list[Job]:
        """Stops the run, and returns the jobs that finished in its last steps."""
        self.run.close()
        return self.update()

    @property
    def exit_status(self) -> ExitStatus:
        board = self.board
        if board.failure:
            return ExitStatus.BAD_INPUT if board.failure.bad_input else ExitStatus.SOME_FAILED
        if not board.over:
            return ExitStatus.INTERRUPTED
        return ExitStatus.SOME_FAILED if board.stages["error"] else ExitStatus.FINISHED
