"""Runs the command on a pseudo-terminal, for the benchmarks that need its dashboard."""

import os
import pty
import select
import subprocess
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Terminal:
    def __init__(self, process: subprocess.Popen[bytes], descriptor: int):
        self.process = process
        self._descriptor = descriptor

    def read(self, seconds: float, until: bytes | None = None) -> bool:
        """Takes in what is drawn for so long. Returns True as soon as `until` is."""
        deadline, seen = time.perf_counter() + seconds, b""
        while (left := deadline - time.perf_counter()) > 0:
            if select.select([self._descriptor], [], [], left)[0]:
                seen = seen[-200:] + os.read(self._descriptor, 1 << 16)
                if until and until in seen:
                    return True
        return False

    def type(self, keys: bytes) -> None:
        os.write(self._descriptor, keys)


@contextmanager
def treadle_on_a_terminal(arguments: list[object], data: Path, prelude: str = "") -> Iterator[Terminal]:
    """At 200x60, with `data` as the user's data folder. `prelude` is Python to run first."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (60, 200))
    command = [sys.executable, "-c", f"{prelude}\nfrom treadle_tui.cli import main; main()", "run"]
    environment = os.environ | {"TERM": "xterm-256color", "TREADLE_DATA": str(data)}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*command, *map(str, arguments)], env=environment, **streams) as process:
        os.close(theirs)
        terminal = Terminal(process, ours)
        try:
            yield terminal
        finally:
            process.terminate()
            with suppress(OSError):  # the terminal's other end has closed
                terminal.read(600)
            os.close(ours)
