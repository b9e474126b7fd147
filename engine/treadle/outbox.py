"""Where a source's events wait for their reader."""

import threading
from collections.abc import Iterable

from treadle.events import Event


class Outbox:
    def __init__(self) -> None:
        self._news = threading.Condition()
        self._events: list[Event] = []

    def publish(self, events: Iterable[Event]) -> None:
        with self._news:
            self._events += events
            self._news.notify_all()

    def poll(self, timeout: float) -> list[Event]:
        with self._news:
            self._news.wait_for(lambda: self._events, timeout)
            events, self._events = self._events, []
        return events
