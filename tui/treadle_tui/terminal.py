"""The process's dealings with its terminal: the keyboard, signals and messages."""

import os
import signal
import sys
from types import FrameType
from typing import Any, Self

from treadle_tui.text import visible

STDIN, STDOUT, STDERR = 0, 1, 2


def tell(message: str) -> None:
    print(visible(message, keep="\n"), file=sys.stderr)


def complain(message: str) -> None:
    tell(f"treadle: {message}")


def claim_for_dashboard() -> bool:
    """Whether there is a terminal to draw on. If so, keys come from it, even after prompts were piped in."""
    if not (os.isatty(STDOUT) and os.isatty(STDERR)) or os.environ.get("TERM") == "dumb":
        return False
    if not os.isatty(STDIN):
        try:
            _redirect(STDIN, os.ctermid())
        except OSError:
            return False
    return True


def discard(descriptor: int) -> None:
    """Lets writes succeed on a descriptor whose reader has gone."""
    _redirect(descriptor, os.devnull)


def _redirect(descriptor: int, path: str) -> None:
    opened = os.open(path, os.O_RDWR)
    os.dup2(opened, descriptor)
    os.close(opened)


class Interruption:
    """Turns SIGINT, SIGTERM and SIGHUP into a flag, so that a run always leaves by its ordinary path."""

    def __init__(self) -> None:
        self.requested = False
        self._terminals = [descriptor for descriptor in (STDOUT, STDERR) if os.isatty(descriptor)]
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if self.requested and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.requested = True
        for descriptor in self._terminals:
            if not os.isatty(descriptor):  # the window was closed
                discard(descriptor)
