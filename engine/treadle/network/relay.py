"""What the sources whose jobs run in other processes have in common."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from treadle.backlog import Occurrences
from treadle.errors import TreadleError
from treadle.events import Event, Failed, Source
from treadle.outbox import Outbox
from treadle.request import Request, Unreadable

# Joining a cluster that does not answer cannot be interrupted.
CLOSE_WAIT_S = 20.0


class Submission(Struct, frozen=True):
    job: int
    request: Request | Unreadable  # one sample, with the id and seed that a local engine would give it
    released: float


class Relay(Source):
    """Numbers the jobs and holds the events. A subclass works on an event loop, on a thread of its own.

    There it gets the submissions and commands in order, once `_connect` has returned.
    """

    def __init__(self) -> None:
        self._outbox = Outbox()
        self._numbering = threading.Lock()
        self._submitted = 0
        self._occurrences = Occurrences()
        self._unix_offset = time.time() - time.perf_counter()
        self._loop = asyncio.new_event_loop()
        self._inbox: asyncio.Queue[Callable[[], None]] = asyncio.Queue()
        self._main = self._loop.create_task(self._serve())
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def submit(self, request: Request | Unreadable) -> int:
        with self._numbering:
            first, now = self._submitted + 1, time.perf_counter()
            for sample in request.samples():
                self._submitted += 1
                self._post(self._accept, Submission(self._submitted, self._identified(sample), now))
            return first

    def cancel(self, job: int) -> None:
        self._post(self._obey, "cancel", job)

    def pause(self, job: int) -> None:
        self._post(self._obey, "pause", job)

    def resume(self, job: int) -> None:
        self._post(self._obey, "resume", job)

    def clear_cache(self) -> None:
        self._post(self._clear_cache)

    def poll(self, timeout: float = 0.0) -> list[Event]:
        return self._outbox.poll(timeout)

    def close(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._main.cancel)
        self._thread.join(CLOSE_WAIT_S)

    async def _connect(self, tasks: asyncio.TaskGroup) -> None:
        """Publishes `Ready`, or raises. An error in one of `tasks` fails the source; closing ends them."""
        raise NotImplementedError

    async def _disconnect(self) -> None:
        raise NotImplementedError

    def _accept(self, submission: Submission) -> None:
        raise NotImplementedError

    def _obey(self, command: str, job: int) -> None:
        """`command` names a method of `Source`. The job may have finished."""
        raise NotImplementedError

    def _clear_cache(self) -> None:
        pass

    def _publish(self, *events: Event) -> None:
        self._outbox.publish(events)

    def _identified(self, request: Request | Unreadable) -> Request | Unreadable:
        return self._occurrences.counted(replace(request, number=request.number or self._submitted))

    def _post(self, method: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, lambda: method(*arguments))

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            await self._connect(tasks)
            while True:
                (await self._inbox.get())()

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._main)
        except asyncio.CancelledError:
            pass
        except ExceptionGroup as errors:
            error = errors.exceptions[0]
            expected = isinstance(error, TreadleError)
            self._publish(Failed(str(error) if expected else f"{type(error).__name__}: {error}", expected))
        finally:
            self._loop.run_until_complete(self._disconnect())
            self._loop.close()
