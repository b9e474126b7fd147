"""Spreads jobs over replicas, moves them when one is idle or dead, and merges their events."""

import asyncio
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter

from msgspec.structs import replace

from treadle.errors import OptionError
from treadle.events import (
    Event,
    Failed,
    Finished,
    Generated,
    JobEvent,
    Loading,
    Placed,
    Prefilled,
    Queued,
    Ready,
    Stepped,
    Waiting,
)
from treadle.network.relay import Relay, Submission
from treadle.network.replicas.actor import Command
from treadle.network.replicas.cluster import Cluster, Link
from treadle.network.replicas.routing import Prefix, Router, prefix_of
from treadle.options import Options
from treadle.runs.steering import renumbered

# A call through Ray costs a few milliseconds of the engines' cores, so events come in batches.
EXCHANGE_S = 0.1
GATHER_S = 0.005  # jobs that are released together are placed together
STRAGGLERS_S = 30.0  # after the first replica is ready, the run starts without those that are not


@dataclass(eq=False)
class _Job:
    submission: Submission
    prefix: Prefix
    order: str | None = None  # "cancel" or "pause", which goes with it to another replica
    announced: bool = False
    handed_at: float = 0.0  # when its present replica got it
    faults: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Replica:
    number: int
    link: Link
    ready: Ready | None = None
    step: Stepped | None = None
    clock_offset: float = math.inf  # ours minus its own
    submitted: int = 0
    jobs: dict[int, _Job] = field(default_factory=dict)  # by its own numbers
    numbers: dict[int, int] = field(default_factory=dict)  # its own -> ours
    unstarted: set[int] = field(default_factory=set)
    commands: list[Command] = field(default_factory=list)
    wanted: asyncio.Event = field(default_factory=asyncio.Event)

    def tell(self, method: str, *arguments: object) -> None:
        self.commands.append((method, arguments))
        self.wanted.set()

    def drop(self, own: int) -> _Job:
        """Whatever it still says about the job is passed over."""
        self.unstarted.discard(own)
        del self.numbers[own]
        return self.jobs.pop(own)


class Replicas(Relay):
    """A job's tokens depend on its request alone, so moving it or running it again changes none."""

    def __init__(self, model: str, options: Options, count: int, cluster: Cluster):
        self._model, self._options, self._count, self._cluster = model, options, count, cluster
        self._alive: dict[int, _Replica] = {}
        self._whereabouts: dict[int, tuple[_Replica, int]] = {}
        self._unplaced: dict[int, _Job] = {}
        self._router = Router()
        self._roll_call = asyncio.Event()  # a replica is ready, or dead
        self._started_at = math.inf
        self._steps = 0
        super().__init__()

    async def _connect(self, tasks: asyncio.TaskGroup) -> None:
        # On this thread, since a local Ray's processes end with the thread that started them.
        links = self._cluster.start(self._model, self._options, self._count)
        self._alive = {number: _Replica(number, link) for number, link in enumerate(links, 1)}
        for replica in self._alive.values():
            tasks.create_task(self._attend(replica))
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as patience:
                while not self._alive or len(self._working) < len(self._alive):
                    await self._roll_call.wait()
                    self._roll_call.clear()
                    if self._working and patience.when() is None:
                        patience.reschedule(self._loop.time() + STRAGGLERS_S)
        each = [replica.ready for replica in self._working if replica.ready]
        totals = {
            name: sum(getattr(ready, name) for ready in each) for name in ("threads", "pages", "max_batch")
        }
        self._started_at = perf_counter()
        self._publish(replace(each[0], time=self._started_at, replicas=self._count, **totals))

    async def _disconnect(self) -> None:
        self._cluster.stop()

    @property
    def _working(self) -> list[_Replica]:
        return [replica for replica in self._alive.values() if replica.ready]

    def _accept(self, submission: Submission) -> None:
        if not self._unplaced:
            self._loop.call_later(GATHER_S, self._post, self._place)
        self._unplaced[submission.job] = _Job(submission, prefix_of(submission.request))

    def _obey(self, command: str, job: int) -> None:
        self._place()
        if job in self._whereabouts:
            replica, own = self._whereabouts[job]
            replica.tell(command, own)
            if replica.jobs[own].order != "cancel":
                replica.jobs[own].order = None if command == "resume" else command

    def _clear_cache(self) -> None:
        self._place()
        self._router.forget()
        for replica in self._working:
            replica.tell("clear_cache")

    def _place(self) -> None:
        if not (self._unplaced and self._working):
            return
        jobs = [self._unplaced.pop(number) for number in sorted(self._unplaced)]
        loads = {replica.number: len(replica.jobs) for replica in self._working}
        for job, number in zip(jobs, self._router.place([job.prefix for job in jobs], loads), strict=True):
            self._hand(job, self._alive[number])

    def _hand(self, job: _Job, replica: _Replica) -> None:
        own = replica.submitted = replica.submitted + 1
        replica.jobs[own], replica.numbers[own] = job, job.submission.job
        replica.unstarted.add(own)
        self._whereabouts[job.submission.job] = replica, own
        replica.tell("submit", job.submission.request)
        if job.order:
            replica.tell(job.order, own)
        self._publish(Placed(job.submission.job, replica.number))

    def _feed(self, idle: _Replica) -> None:
        """A replica that has room, and nothing waiting, takes jobs that another has not started."""
        if idle.unstarted or not idle.ready or len(idle.jobs) >= idle.ready.max_batch:
            return

        def spare(replica: _Replica) -> int:
            return min(len(replica.unstarted), (len(replica.jobs) - len(idle.jobs)) // 2)

        busy = max(self._working, key=spare)
        if (count := spare(busy)) > 0:
            movable = [own for own in busy.unstarted if not busy.jobs[own].order]
            movable.sort(key=lambda own: (busy.jobs[own].prefix, own))  # so that at most one group is split
            for own in sorted(movable[-count:]):
                busy.tell("cancel", own)
                self._router.remember(idle.number, busy.jobs[own].prefix)
                self._hand(busy.drop(own), idle)

    async def _attend(self, replica: _Replica) -> None:
        try:
            while True:
                replica.wanted.clear()
                commands, replica.commands = replica.commands, []
                events, then = await replica.link(commands)
                replica.clock_offset = min(replica.clock_offset, perf_counter() - then)
                # It comes with an error for each of its jobs, which were not at fault and run again.
                if events and isinstance(failure := events[-1], Failed):
                    if failure.bad_input:
                        raise OptionError(failure.message)
                    raise ConnectionError(failure.message)
                self._publish(*self._merged(replica, events))
                self._feed(replica)
                with suppress(TimeoutError):
                    # While it has jobs waiting, late news keeps none from starting.
                    async with asyncio.timeout(EXCHANGE_S * (2 if replica.unstarted else 1)):
                        await replica.wanted.wait()
        except ConnectionError as error:
            self._bury(replica, str(error))

    def _bury(self, replica: _Replica, cause: str) -> None:
        del self._alive[replica.number]
        self._roll_call.set()
        if not self._alive:
            raise ConnectionError(f"every replica has died; the last because: {cause}")
        for job in replica.jobs.values():
            number = job.submission.job
            job.faults.append("replica")
            del self._whereabouts[number]
            self._unplaced[number] = job
            self._publish(Waiting(number, f"replica {replica.number} died", restarted=True))
        self._place()

    def _merged(self, replica: _Replica, events: Iterable[Event]) -> Iterator[Event]:
        """In our numbers and on our clock, as if there were one engine."""
        offset = replica.clock_offset
        for event in events:
            if isinstance(event, Stepped):
                replica.step = event
                yield self._step_of_all(replica, event)
            elif isinstance(event, Ready):
                self._enlist(replica, event)
            elif isinstance(event, Loading | Failed):
                if replica.number == min(self._alive) and not self._working:
                    yield event
            elif isinstance(event, JobEvent) and (job := replica.jobs.get(event.job)):
                number, released = job.submission.job, max(job.submission.released, self._started_at)
                if isinstance(event, Generated | Prefilled):
                    replica.unstarted.discard(event.job)
                    yield replace(event, job=number, time=event.time + offset)
                elif isinstance(event, Waiting):
                    yield replace(event, job=number, reason=renumbered(event.reason, replica.numbers))
                elif isinstance(event, Queued):
                    job.handed_at = event.time + offset
                    if not job.announced:
                        job.announced = True
                        yield replace(event, job=number, time=released)
                elif isinstance(event, Finished):
                    replica.drop(event.job)
                    del self._whereabouts[number]
                    result = replace(
                        event.result,
                        released_at=released + self._unix_offset,
                        queue_s=event.result.queue_s + max(0.0, job.handed_at - released),
                        replica=replica.number,
                        retries=len(job.faults),
                        faults=job.faults,
                    )
                    yield Finished(number, result, event.time + offset)
                else:
                    yield replace(event, job=number)

    def _enlist(self, replica: _Replica, ready: Ready) -> None:
        if any(
            other.ready and other.ready.engine.checkpoint != ready.engine.checkpoint
            for other in self._working
        ):
            raise OptionError(f"{self._model} is not the same model on every node")
        replica.ready = ready
        self._roll_call.set()
        self._place()

    def _step_of_all(self, replica: _Replica, step: Stepped) -> Stepped:
        latest = [each.step for each in self._alive.values() if each.step]
        reasons = [renumbered(each.step.queue_reason, each.numbers) for each in self._working if each.step]
        self._steps += 1
        return replace(
            step,
            step=self._steps,
            held_pages=sum(each.held_pages for each in latest),
            cached_pages=sum(each.cached_pages for each in latest),
            queue_reason=next(filter(None, reasons), ""),
            time=step.time + replica.clock_offset,
            batch=[(replica.numbers[own], *rows) for own, *rows in step.batch if own in replica.numbers],
            admitted=[replica.numbers[own] for own in step.admitted if own in replica.numbers],
            gpus=tuple(gpu for each in latest for gpu in each.gpus),
        )
