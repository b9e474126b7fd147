"""What runs in each Ray actor."""

from time import perf_counter
from typing import Any

from treadle.events import Event
from treadle.options import Options
from treadle.worker import Worker

Command = tuple[str, tuple[Any, ...]]  # a method of `Source`, and its arguments


class Actor:
    """The engine steps on its own thread, so Ray is no part of a step."""

    def __init__(self, model: str, options: Options):
        self._worker = Worker(model, options)

    def exchange(self, commands: list[Command]) -> tuple[list[Event], float]:
        """Returns the events since the last call, and the time on this computer's clock."""
        for method, arguments in commands:
            getattr(self._worker, method)(*arguments)
        return self._worker.poll(), perf_counter()
