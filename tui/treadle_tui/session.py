"""One run, as a front end holds it."""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from treadle.commands import Command
from treadle.events import Event
from treadle.runs.run import Run
from treadle_tui.board import Board
from treadle_tui.debugger import Debugger
from treadle_tui.job import Job
from treadle_tui.run_board import RunBoard

if TYPE_CHECKING:
    from treadle_tui.chat import Chat


class ExitStatus(IntEnum):
    FINISHED = 0
    SOME_FAILED = 1
    BAD_INPUT = 2
    INTERRUPTED = 130


class Feed(Protocol):
    """Where a session's events come from and its commands go: a `Run`, or a server's `Traffic`."""

    @property
    def ended(self) -> bool: ...

    def poll(self) -> Sequence[Any]: ...

    def cancel(self, job: int) -> None: ...

    def pause(self, job: int) -> None: ...

    def resume(self, job: int) -> None: ...

    def debug(self, command: Command) -> None: ...

    def start(self) -> None: ...

    def close(self) -> None: ...


class Session:
    def __init__(self, run: Run, model: str, defaults: Mapping[str, Any] | None = None):
        """Make it before the run starts. `defaults` are the settings that typed prompts begin with."""
        self._follow(run, RunBoard(model, run))
        self._defaults = defaults or {}

    def _follow(self, run: Feed, board: Board) -> None:
        self.run, self.board = run, board
        self.debugger = Debugger(run.debug, board)
        self.on_events: Callable[[Sequence[Event]], None] = lambda _: None

    @cached_property
    def chat(self) -> "Chat | None":
        """None where no job can be added."""
        from treadle_tui.chat import Chat

        return Chat(self.board, self._defaults) if isinstance(self.board, RunBoard) else None

    def update(self) -> list[Job]:
        """Takes in what has happened since the last call, and returns the jobs that finished."""
        self.on_events(events := self.run.poll())
        finished = self.board.fold(events)
        self.debugger.fold(events)
        return finished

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
