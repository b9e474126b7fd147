"""The engine's time."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class Clock:
    """`time.perf_counter()`, less the time that the engine stood halted. Any thread may read it."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = (
            0.0,
            None,
        )  # seconds left out, and the time at which it stands

    def now(self) -> float:
        left_out, standing = self._state
        return perf_counter() - left_out if standing is None else standing

    @property
    def left_out_s(self) -> float:
        left_out, standing = self._state
        return left_out if standing is None else perf_counter() - standing

    def stop(self) -> None:
        self._state = 0.0, self.now()

    def start(self) -> None:
        self._state = self.left_out_s, None

    @contextmanager
    def stopped(self) -> Iterator[None]:
        running = self._state[1] is None
        self.stop()
        try:
            yield
        finally:
            if running:
                self.start()
