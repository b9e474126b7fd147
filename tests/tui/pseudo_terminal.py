"""Runs a command on a real pseudo-terminal, and shows what a person would see."""

import fcntl
import os
import re
import select
import subprocess
import termios
import time

import pyte

PATIENCE_S = 60
# The alternate screen, the mouse, focus reports, bracketed paste; the cursor and line wrap.
MODES_AT_REST = {
    1049: False,
    1000: False,
    1003: False,
    1006: False,
    1004: False,
    2004: False,
    25: True,
    7: True,
}
_MODE_SWITCH = re.compile(rb"\x1b\[\?(\d+)([hl])")


class PseudoTerminal:
    def __init__(self, command, cwd, stdin=None):
        self._master, slave = os.openpty()
        termios.tcsetwinsize(slave, (24, 80))
        self._settings = termios.tcgetattr(slave)
        self._screen = pyte.Screen(80, 24)
        self._stream = pyte.ByteStream(self._screen)
        self.output = b""
        environment = {name: value for name, value in os.environ.items() if name not in {"COLUMNS", "LINES"}}
        self.process = subprocess.Popen(
            command,
            cwd=cwd,
            env=environment | {"TERM": "xterm-256color"},
            stdin=slave if stdin is None else subprocess.PIPE,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(1, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        if stdin is not None:
            self.process.stdin.write(stdin.encode())
            self.process.stdin.close()

    @property
    def screen(self):
        return "\n".join(self._screen.display)

    @property
    def scrollback(self):
        """What was written after the dashboard closed."""
        return self.output.rpartition(b"\x1b[?1049l")[2].decode()

    def type(self, keys):
        os.write(self._master, keys.encode())

    def wait_for(self, text):
        deadline = time.monotonic() + PATIENCE_S
        while text not in self.screen:
            assert self._read() and time.monotonic() < deadline, f"no {text!r} in:\n{self.screen}"

    def wait_for_exit(self, within_s=PATIENCE_S):
        deadline = time.monotonic() + within_s
        while self._read():
            assert time.monotonic() < deadline, f"still running:\n{self.screen}"
        return self.process.wait(within_s)

    def assert_restored(self):
        switched = {int(mode): state == b"h" for mode, state in _MODE_SWITCH.findall(self.output)}
        assert {mode: switched.get(mode, state) for mode, state in MODES_AT_REST.items()} == MODES_AT_REST
        assert termios.tcgetattr(self._master) == self._settings

    def hang_up(self):
        if self._master is not None:
            os.close(self._master)
            self._master = None

    def close(self):
        self.process.kill()
        self.process.wait()
        self.hang_up()

    def _read(self):
        """False once the command has let go of the terminal."""
        if not select.select([self._master], [], [], 0.1)[0]:
            return True
        try:
            data = os.read(self._master, 1 << 16)
        except OSError:
            return False
        self.output += data
        self._stream.feed(data)
        return bool(data)
