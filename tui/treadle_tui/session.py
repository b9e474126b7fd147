"""One run, as a front end holds it."""

from collections.abc import Iterable
from enum import IntEnum

from treadle.events import Finished, Source
from treadle.request import Request, Unreadable
from treadle.runs.report import Tally
from treadle_tui.board import Board
from treadle_tui.job import Job


class ExitStatus(IntEnum):
    FINISHED = 0
    SOME_FAILED = 1
    BAD_INPUT = 2
    INTERRUPTED = 130


class Session:
    def __init__(self, source: Source, model: str, requests: Iterable[Request | Unreadable]):
        self.source = source
        self.board = Board(model)
        self.tally = Tally()
        for request in requests:
            self.submit(request)

    def submit(self, request: Request | Unreadable) -> None:
        self.board.add(self.source.submit(request), request)

    def update(self) -> list[Job]:
        """Takes in what has happened since the last call, and returns the jobs that finished."""
        events = self.source.poll()
        self.board.fold(events)
        finished = [event for event in events if type(event) is Finished]
        for event in finished:
            self.tally.add(event.result)
        return [self.board.jobs[event.job] for event in finished]

    def close(self) -> list[Job]:
        """Stops the source, and returns the jobs that finished in its last steps."""
        self.source.close()
        return self.update()

    @property
    def exit_status(self) -> ExitStatus:
        board = self.board
        if board.failure:
            return ExitStatus.BAD_INPUT if board.failure.bad_input else ExitStatus.SOME_FAILED
        if not board.over:
            return ExitStatus.INTERRUPTED
        return ExitStatus.SOME_FAILED if board.stages["error"] else ExitStatus.FINISHED
