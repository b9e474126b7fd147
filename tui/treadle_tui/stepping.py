"""`--ui step` without a terminal: events go out as JSON lines, and each line that comes in is a step."""

import os
import select
import time
from collections.abc import Sequence

from treadle.events import Event, Loading
from treadle_tui.debugger import Debugger
from treadle_tui.history import event_line
from treadle_tui.session import Session
from treadle_tui.terminal import STDIN, Interruption

POLL_S = 0.005
LONGEST_COUNT = 12  # digits


def show_steps(session: Session, interruption: Interruption) -> None:
    debugger, line = session.debugger, b""
    session.on_events = _write
    while not (session.board.over or interruption.requested):
        if not debugger.halted:
            time.sleep(POLL_S)
        # A byte at a time, so that no line waits in a buffer where `select` cannot see it.
        elif select.select([STDIN], [], [], POLL_S)[0]:
            byte = os.read(STDIN, 1)
            line += byte
            if line.strip() == b"q" and byte in b"\n":
                break
            if byte in b"\n":
                _obey(debugger, line)
                line = b""
        session.update()
    session.close()


def _obey(debugger: Debugger, line: bytes) -> None:
    word = line.strip()
    if not line or word == b"c":  # after the end of the input nothing could end a halt
        debugger.go()
    else:
        debugger.step(max(1, int(word[:LONGEST_COUNT])) if word.isdigit() else 1)


def _write(events: Sequence[Event]) -> None:
    if lines := [event_line(event) for event in events if type(event) is not Loading]:
        print("\n".join(lines), flush=True)
