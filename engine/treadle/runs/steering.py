"""A debugger's commands and their answers, between a run's job numbers and its source's."""

import re
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from treadle.commands import Breakpoint, Command, Go, Inspect, SetBreakpoints
from treadle.events import CacheMap, Continued, Halted, Inspection, Source, Stepped

Answer = Stepped | Halted | Continued | Inspection | CacheMap

_JOB_NAMED = re.compile(r"(?<=\bjob )\d+")
_QUOTE = re.compile(r"""(?=['"])""")


def renumbered(reason: str, numbers: Mapping[int, int]) -> str:
    """A reason for waiting may name another job, by its source's number."""
    return _JOB_NAMED.sub(lambda match: str(numbers.get(int(match[0]), match[0])), reason)


class EngineClock:
    """The engine's time, as far as its events have told: it stands still during a halt."""

    def __init__(self, clock: Callable[[], float]):
        self._clock = clock
        self._standing: float | None = None
        self._left_out_s = 0.0

    def __call__(self) -> float:
        return self._clock() - self._left_out_s if self._standing is None else self._standing

    @property
    def standing(self) -> bool:
        return self._standing is not None

    def stop(self) -> None:
        self._standing = self()

    def follow(self, event: Halted | Continued) -> None:
        if isinstance(event, Halted):
            self._standing = event.time
        else:
            self._standing, self._left_out_s = None, event.left_out_s


class Steering:
    def __init__(self, source: Source, sent: Mapping[int, int], flying: Mapping[int, int], now: EngineClock):
        """`sent` gives the source's number for each job that it holds, and `flying` the run's."""
        self.attended = False  # whether someone is going from step to step, and so waits for each answer
        self._source, self._sent, self._flying, self._now = source, sent, flying, now
        self._breakpoints: Sequence[Breakpoint] = ()
        self._until: list[Breakpoint] = []

    def obey(self, command: Command) -> None:
        if isinstance(command, SetBreakpoints):
            self._breakpoints = command.breakpoints
            self._set_breakpoints(self._sent)
        elif isinstance(command, Go):
            # Its job may have no number at the source yet, so `until` goes among the breakpoints.
            self._until = [command.until] if command.until else []
            self._set_breakpoints(self._sent)
            self._source.debug(Go(command.steps))
            self.attended = command.steps is not None
        else:
            if isinstance(command, Inspect):  # the engine stands still for it, and says so only afterwards
                self._now.stop()
            self._source.debug(command)

    def expect(self, job: int, number: int) -> None:
        """Call it before the job is submitted, or the engine might run past a breakpoint."""
        if any(each.job == job for each in (*self._breakpoints, *self._until)):
            self._set_breakpoints({**self._sent, job: number})

    def told(self, event: Answer) -> Answer:
        ours = self._flying
        match event:
            case Stepped():
                return replace(
                    event,
                    queue_reason=event.queue_reason and renumbered(event.queue_reason, ours),
                    batch=[(ours[job], a, b, c) for job, a, b, c in event.batch if job in ours],
                    admitted=[ours[job] for job in event.admitted if job in ours],
                )
            case Halted():
                self._now.follow(event)
                self.attended = True
                words, *quoted = _QUOTE.split(event.reason, maxsplit=1)  # a model's text stays as it is
                reason = renumbered(words, ours) + "".join(quoted)
                return replace(event, reason=reason, culprit=ours.get(event.culprit or 0))
            case Continued():
                self._now.follow(event)
            case CacheMap():
                return replace(
                    event, pages={ours[job]: own for job, own in event.pages.items() if job in ours}
                )
        return event

    def _set_breakpoints(self, numbers: Mapping[int, int]) -> None:
        points = [
            replace(each, job=each.job and numbers[each.job])
            for each in (*self._breakpoints, *self._until)
            if each.job is None or each.job in numbers
        ]
        self._source.debug(SetBreakpoints(points))
