"""A server's jobs as a front end follows them. It stands where a run has its `Run`."""

import threading
import time
from collections import deque
from collections.abc import Sequence

from treadle.commands import Command
from treadle.errors import TreadleError
from treadle.events import Event, Failed, Finished, Source, Waiting
from treadle.network.arrivals import Arrived
from treadle.network.server.journal import Journal
from treadle.network.server.server import Server

NAP_S = 0.05


class Traffic:
    """Its jobs have the source's numbers. With a journal, a `Finished` comes once its result is on disk."""

    def __init__(self, server: Server, source: Source, journal: Journal | None):
        self.source = source
        self.clock = time.perf_counter
        self._server, self._journal = server, journal
        self._once_paused: set[int] = set()
        self._unsaved: deque[Sequence[Event | Arrived]] = deque()
        self._unseen: deque[Sequence[Event | Arrived]] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="journal", daemon=True)

    def start(self) -> None:
        """Neither the disk nor the screen can delay a client."""
        self._server.start(self.source, (self._unsaved if self._journal else self._unseen).append)
        if self._journal:
            self._thread.start()

    @property
    def ended(self) -> bool:
        return False  # a server goes on until it is stopped

    def poll(self) -> list[Event | Arrived]:
        return _drained(self._unseen)

    def cancel(self, job: int) -> None:
        self.source.cancel(job)

    def pause(self, job: int) -> None:
        self.source.pause(job)

    def resume(self, job: int) -> None:
        self.source.resume(job)

    def debug(self, command: Command) -> None:
        self.source.debug(command)

    def close(self) -> None:
        self._server.close()
        self.source.close()
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def _work(self) -> None:
        try:
            while not self._closing.wait(NAP_S):
                self._save()
            self._save()
        except TreadleError as error:
            self._unseen.append([Failed(str(error), bad_input=True)])

    def _save(self) -> None:
        assert self._journal
        events, finished = _drained(self._unsaved), []
        for event in events:
            if type(event) is Waiting and event.paused:
                self._once_paused.add(event.job)
            elif type(event) is Finished:
                finished.append((event.job, event.result, event.job in self._once_paused))
                self._once_paused.discard(event.job)
        if finished:
            self._journal.write(finished)
        if events:
            self._unseen.append(events)


def _drained(batches: deque[Sequence[Event | Arrived]]) -> list[Event | Arrived]:
    return [event for _ in range(len(batches)) for event in batches.popleft()]
