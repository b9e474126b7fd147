"""Carries out a run on any source: releases its jobs, saves their results, and passes the events on."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from treadle.commands import Command, Inspect
from treadle.errors import TreadleError
from treadle.events import (
    Event,
    Failed,
    Finished,
    FinishReason,
    Inspection,
    Loading,
    Ready,
    Result,
    Source,
    Waiting,
)
from treadle.request import Request, Unreadable
from treadle.runs.conversation import follow_up
from treadle.runs.resume import Ledger, probe_of
from treadle.runs.schedule import Addition, Entry
from treadle.runs.steering import Answer, EngineClock, Steering, renumbered

# Where no release depends on an answer, sleeping spares the engine a thread switch at every step.
NAP_S = 0.05
NAP_WHILE_STEPPING_S = 0.005
RELEASES_AT_A_TIME = 1000
_AT_ONCE: set[Addition] = {"typed", "branch"}


class Run:
    """Its events are the source's, but a job's number is that of its ticket, from 1.

    A job's `Finished` comes only once its result is on disk. Warm-ups give no events.
    """

    def __init__(self, source: Source, ledger: Ledger, clock: Callable[[], float] = time.perf_counter):
        self.ledger = ledger
        self.tickets = ledger.tickets
        self.level = 0
        self.clock = clock
        self._source = source
        self._ready: Ready | None = None
        self._stopped = False
        self._next = 1  # the first job that the load pattern has not reached
        self._due = 0.0
        self._gaps: Iterator[float] | None = None  # None between levels
        self._flying: dict[int, int] = {}  # the source's numbers -> ours
        self._sent: dict[int, int] = {}  # and back
        self._trials: dict[int, int | None] = {}  # warm-ups, and probes with the jobs that they repeat
        self._submitted = 0  # the source's last number
        self._now = EngineClock(clock)
        self._steering = Steering(source, self._sent, self._flying, self._now)
        self._debugging: deque[Command] = deque()
        # Added jobs that do not wait for the load pattern.
        self._ahead = deque(job for job, ticket in enumerate(self.tickets, 1) if ticket.added in _AT_ONCE)
        self._conversations = any(ticket.turn > 1 for ticket in self.tickets)
        self._used_cache = False
        self._held: dict[int, bool] = {}  # paused before release -> whether its turn has come
        self._once_paused: set[int] = set()
        self._unsaved: dict[int, Result] = {}
        self._unseen: list[Event] = []
        self._commands: deque[Callable[[], None]] = deque()
        self._batches: deque[list[Event]] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="run", daemon=True)

    def start(self) -> None:
        """Calls `advance` on a thread of its own, so that a stuck screen delays no job and no write."""
        self._thread.start()

    @property
    def ended(self) -> bool:
        return self._stopped or self.ledger.done == len(self.tickets)

    def poll(self) -> list[Event]:
        return [event for _ in range(len(self._batches)) for event in self._batches.popleft()]

    def cancel(self, job: int) -> None:
        self._commands.append(partial(self._cancel, job))

    def pause(self, job: int) -> None:
        self._commands.append(partial(self._pause, job))

    def resume(self, job: int) -> None:
        self._commands.append(partial(self._resume, job))

    def debug(self, command: Command) -> None:
        """It takes effect after any warm-ups. `Inspect` takes the number of any job, finished or not."""
        self._debugging.append(command)

    def add(self, entries: Sequence[Entry], kind: Addition) -> range:
        """Returns the new jobs' numbers. A file's go last, and the others are released at once."""
        jobs = self.ledger.add(
            entries, kind, len(self.ledger.load.levels) - 1 if kind == "file" else self.level
        )
        self._conversations |= any(entry.later_turns for entry in entries)
        if kind in _AT_ONCE:
            self._ahead.extend(jobs)
        return jobs

    def why_held(self, job: int) -> str:
        """Why an unfinished job has not been released, or "" if it has."""
        ticket = self.tickets[job - 1]
        if job in self._sent:
            return ""
        if not self._ready:
            return "the model is loading"
        if self._trials:
            return "warming up" if self.ledger.load.num_warmups else "checking the earlier results"
        if ticket.turn > 1:
            return f"follows the answer of job {job - 1}"
        level = self.ledger.load.levels[ticket.level]
        return f"not yet released: {level}" if ticket.level == self.level else f"in a later level: {level}"

    def close(self) -> None:
        """Stops the source, and saves what finished in its last steps."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        self._source.close()
        self.advance()

    def advance(self, timeout: float = 0.0) -> None:
        """Takes in the source's events, releases the jobs that are due, and saves the finished ones."""
        events = self._source.poll(timeout)
        if self._stopped:
            return
        try:
            try:
                self._take(events)
                if self._ready and not (self._stopped or self._closing.is_set()):
                    while self._commands:
                        self._commands.popleft()()
                    while self._debugging and not self._trials:
                        self._debug(self._debugging.popleft())
                    self._release()
                    while self._ahead and not self._trials:
                        if not self._passed_over(job := self._ahead.popleft()):
                            self._send(job)
            finally:
                self._save()
        except TreadleError as error:
            self._fail(Failed(str(error), bad_input=True))
        if self._unseen:
            self._batches.append(self._unseen)
            self._unseen = []

    def _work(self) -> None:
        try:
            while not (self._closing.is_set() or self._stopped):
                more = self._next <= len(self.tickets)
                limit = self.ledger.load.levels[self.level].max_concurrency
                full = limit is not None and len(self._flying) >= limit
                wait = NAP_WHILE_STEPPING_S if self._steering.attended else NAP_S
                if more and self._gaps and not (full or self._now.standing):
                    wait = min(wait, max(0.0, self._due - self._now()))
                if self._conversations or not self._ready or (more and full):
                    self.advance(wait)
                else:
                    self._closing.wait(wait)
                    self.advance()
        except Exception as error:
            self._fail(Failed(f"{type(error).__name__}: {error}", bad_input=False))
            self._batches.append(self._unseen)

    def _fail(self, failure: Failed) -> None:
        self._stopped = True
        saved = self.ledger.has
        self._unseen = [event for event in self._unseen if type(event) is not Finished or saved(event.job)]
        self._unseen.append(failure)

    def _take(self, events: list[Event]) -> None:
        self._stopped = any(type(event) is Failed for event in events)
        warming_up = bool(self._trials)
        ended = []  # a step names its jobs after they have finished
        for event in events:
            if isinstance(event, Answer):
                if not warming_up:
                    self._unseen.append(self._steering.told(event))
            elif isinstance(event, Ready):
                self.ledger.check_engine(event.engine)
                self._ready = event
                self._unseen.append(event)
                self._send_trials()
            elif isinstance(event, Loading | Failed):
                self._unseen.append(event)
            elif event.job in self._trials:
                if isinstance(event, Finished) and (probed := self._trials.pop(event.job)):
                    self.ledger.check_probe(probed, event.result)
            elif isinstance(event, Finished):
                del self._sent[job := self._flying[event.job]]
                ended.append(event.job)
                if not (self._stopped and event.result.error):  # those were interrupted, and run again
                    self._finish(job, event.result, event.time)
            elif job := self._flying.get(event.job, 0):
                if isinstance(event, Waiting):
                    event = replace(event, reason=renumbered(event.reason, self._flying))
                self._unseen.append(replace(event, job=job))
        for number in ended:
            del self._flying[number]

    def _debug(self, command: Command) -> None:
        if isinstance(command, Inspect) and (job := command.job):
            result = self._unsaved.get(job) or (self.ledger.read(job) if self.ledger.has(job) else None)
            if job in self._sent:
                command = replace(command, job=self._sent[job])
            elif result and result.request:
                command = result.inspection_order(command.key)
            else:
                self._unseen.append(Inspection(command.key, error=f"job {job} has not run"))
                return
        self._steering.obey(command)

    def _submit(self, request: Request | Unreadable) -> int:
        self._submitted = self._source.submit(request)
        return self._submitted

    def _send_trials(self) -> None:
        ledger = self.ledger
        for job in ledger.probes.values():
            if isinstance(request := self.tickets[job - 1].numbered(), Request):
                self._trials[self._submit(probe_of(request))] = job
        for ticket in itertools.islice(itertools.cycle(self.tickets), ledger.load.num_warmups):
            self._trials[self._submit(ticket.numbered())] = None
        self._used_cache = bool(self._trials)

    def _release(self) -> None:
        for _ in range(RELEASES_AT_A_TIME):
            while self._next <= len(self.tickets) and self._passed_over(self._next):
                self._next += 1
            if self._trials or self._next > len(self.tickets):
                self._due = max(self._due, self._now())  # or a file added later would arrive all at once
                return
            ticket, load = self.tickets[self._next - 1], self.ledger.load
            if self._gaps is None or ticket.level != self.level:
                if self._flying or any(self._held.values()):
                    return
                if self._used_cache:
                    self._source.clear_cache()
                self.level, self._used_cache = ticket.level, True
                self._gaps, self._due = load.gaps(load.levels[ticket.level]), self._now()
            level = load.levels[self.level]
            if self._due > self._now() or len(self._flying) >= (level.max_concurrency or len(self.tickets)):
                return
            self._due += next(self._gaps)
            self._send(self._next)
            self._next += 1

    def _passed_over(self, job: int) -> bool:
        """Whether the load pattern has no part in the job: it is done, or follows one that is not."""
        if self._done(job) or job in self._sent or self._held.get(job):
            return True
        return self.tickets[job - 1].turn > 1 and not self._done(job - 1)

    def _done(self, job: int) -> bool:
        return self.ledger.has(job) or job in self._unsaved

    def _send(self, job: int) -> None:
        if job in self._held:
            self._held[job] = True
        elif request := self._request(job):
            self._steering.expect(job, self._submitted + 1)
            self._sent[job] = number = self._submit(request)
            self._flying[number] = job

    def _request(self, job: int) -> Request | Unreadable | None:
        """None if the job has ended instead, for want of an answer to follow."""
        ticket = self.tickets[job - 1]
        request = ticket.numbered()
        if ticket.turn == 1 or isinstance(request, Unreadable):
            return request
        earlier = self._unsaved.get(job - 1) or self.ledger.read(job - 1)
        if earlier.error:
            self._end_unsent(job, "error", f"{request.origin}: the turn before this one failed")
        elif earlier.finish_reason == "cancelled":
            self._end_unsent(job, "cancelled")
        else:
            asked = Request.from_fields(earlier.request)
            return replace(request, **follow_up(asked, earlier.text, request.prompt or ""))
        return None

    def _finish(self, job: int, result: Result, moment: float) -> None:
        self._unsaved[job] = result
        self._unseen.append(Finished(job, result, moment))
        if job < len(self.tickets) and self.tickets[job].turn > 1 and not self._done(job + 1):
            self._send(job + 1)

    def _end_unsent(self, job: int, reason: FinishReason, error: str | None = None) -> None:
        assert self._ready
        ticket = self.tickets[job - 1]
        self._held.pop(job, None)
        result = Result(
            id=ticket.id,
            finish_reason=reason,
            error=error,
            released_at=time.time(),
            meta=ticket.request.meta,
            engine=self._ready.engine,
        )
        self._finish(job, result, self._now())

    def _save(self) -> None:
        if unsaved := self._unsaved:
            self._unsaved = {}
            self.ledger.write([(job, result, job in self._once_paused) for job, result in unsaved.items()])
            self._once_paused -= unsaved.keys()

    def _cancel(self, job: int) -> None:
        if job in self._sent:
            self._source.cancel(self._sent[job])
        elif not self._done(job):
            self._end_unsent(job, "cancelled")

    def _pause(self, job: int) -> None:
        if job in self._sent:
            self._once_paused.add(job)
            self._source.pause(self._sent[job])
        elif not self._done(job):
            self._held.setdefault(job, False)
            self._unseen.append(Waiting(job, "paused before its release", paused=True))

    def _resume(self, job: int) -> None:
        if job in self._sent:
            self._source.resume(self._sent[job])
        elif job in self._held:
            self._unseen.append(Waiting(job, ""))
            if self._held.pop(job):
                self._send(job)
