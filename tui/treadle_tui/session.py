"""One run, as a front end holds it."""

from enum import IntEnum

from treadle.runs.run import Run
from treadle_tui.board import Board
from treadle_tui.job import Job


class ExitStatus(IntEnum):
    FINISHED = 0
    SOME_FAILED = 1
    BAD_INPUT = 2
    INTERRUPTED = 130


class Session:
    def __init__(self, run: Run, model: str):
        """Make it before the run starts."""
        self.run = run
        self.board = Board(model, run)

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
