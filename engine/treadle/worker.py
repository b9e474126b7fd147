"""The engine's thread: commands in, events out."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from treadle.backlog import Backlog, Occurrences
from treadle.clock import Clock
from treadle.commands import Command
from treadle.errors import TreadleError
from treadle.events import Event, Failed, Loading
from treadle.options import Options
from treadle.outbox import Outbox
from treadle.request import Request, Unreadable

if TYPE_CHECKING:
    from treadle.engine import Engine
    from treadle.stepper import Stepper

# Tokenising a long queue happens between steps, so that it never holds up the running jobs for long.
SUBMISSIONS_PER_STEP = 128
# With this many jobs ahead of it in the engine's queue, a job stays here, where it costs next to nothing.
ENOUGH_WAITING = 1024
# A stalled download cannot be interrupted; the thread is a daemon, so it does not keep the process alive.
# Native code must be waited for, since the process would abort if it ended inside a call.
CLOSE_WAIT_WHILE_DOWNLOADING_S = 1.0

Order = Callable[["Engine"], None]


class _ClosedError(Exception):
    """Unwinds a load that nobody waits for any more."""


class Worker:
    """A `Source` that loads a model and runs it on a thread of its own."""

    def __init__(self, model: str, options: Options):
        self._commands = threading.Condition()
        self._backlog = Backlog()
        self._occurrences = Occurrences()
        self._submitted = 0
        self._urgent: list[int] = []  # jobs that the engine must get out of turn
        self._orders: list[Order] = []
        self._debugging: list[Command] = []
        self._clock = Clock()
        self._closing = False
        self._native = False  # whether the thread has reached native code
        self._outbox = Outbox()
        self._last_words: list[Event] = []  # published together with `Failed`
        self._thread = threading.Thread(target=self._run, args=(model, options), name="engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request | Unreadable) -> int:
        with self._commands:
            first, now = self._submitted + 1, self._clock.now()
            for sample in request.samples():
                self._submitted += 1
                self._backlog.add(self._submitted, self._occurrences.counted(sample), now)
            self._commands.notify()
            return first

    def cancel(self, job: int) -> None:
        self._order(job, lambda engine: engine.cancel(job))

    def pause(self, job: int) -> None:
        self._order(job, lambda engine: engine.pause(job))

    def resume(self, job: int) -> None:
        self._order(job, lambda engine: engine.resume(job))

    def clear_cache(self) -> None:
        self._order(0, lambda engine: engine.clear_cache())

    def debug(self, command: Command) -> None:
        with self._commands:
            self._debugging.append(command)
            self._commands.notify()

    def poll(self, timeout: float = 0.0) -> list[Event]:
        return self._outbox.poll(timeout)

    def close(self) -> None:
        with self._commands:
            self._closing = True
            self._commands.notify()
        self._thread.join(None if self._native else CLOSE_WAIT_WHILE_DOWNLOADING_S)

    def _order(self, job: int, order: Order) -> None:
        with self._commands:
            if job <= self._submitted:
                self._urgent.append(job)
                self._orders.append(order)
                self._commands.notify()

    def _run(self, model: str, options: Options) -> None:
        try:
            # Imported here so that the first screen does not wait for numpy and the tokenizer.
            from treadle.engine import Engine
            from treadle.stepper import Stepper

            settings = msgspec.structs.asdict(options)
            with Engine(model, on_loading=self._report_loading, clock=self._clock, **settings) as engine:
                self._outbox.publish([engine.ready])
                self._serve(engine, Stepper(engine))
        except _ClosedError:
            pass
        except TreadleError as error:
            self._outbox.publish([*self._last_words, Failed(str(error), bad_input=True)])
        except BaseException as error:  # a panic in the tokenizer is no Exception
            self._outbox.publish(
                [*self._last_words, Failed(f"{type(error).__name__}: {error}", bad_input=False)]
            )

    def _serve(self, engine: "Engine", stepper: "Stepper") -> None:
        while self._obey(engine, stepper):
            try:
                events = stepper.advance()
            except BaseException:
                self._last_words = engine.step()  # a failed step leaves an error result for every job
                raise
            self._outbox.publish(events)

    def _obey(self, engine: "Engine", stepper: "Stepper") -> bool:
        """Sleeps until there is work, and hands commands to the engine. False once closed."""
        with self._commands:
            while not (self._urgent or self._debugging or self._room(engine) > 0):
                if self._closing or (engine.busy and not stepper.halted):
                    return not self._closing
                self._commands.wait()
            commands, orders = self._debugging, self._orders
            due = self._backlog.take_next(self._room(engine)) + self._backlog.take(self._urgent)
            self._debugging, self._orders, self._urgent = [], [], []
        for job, request, released in due:
            engine.submit(request, released=max(released, engine.ready.time), number=job)
        for order in orders:
            order(engine)
        for command in commands:
            self._outbox.publish(stepper.obey(command))
        return not self._closing

    def _room(self, engine: "Engine") -> int:
        if (priority := self._backlog.next_priority()) is None:
            return 0
        return min(ENOUGH_WAITING - engine.waiting(priority), SUBMISSIONS_PER_STEP)

    def _report_loading(self, progress: Loading) -> None:
        self._native = progress.stage == "load"
        if self._closing:
            raise _ClosedError
        self._outbox.publish([progress])
