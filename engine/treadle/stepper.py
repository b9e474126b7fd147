"""Carries out a debugger's commands between the steps of an engine."""

from collections.abc import Sequence
from typing import assert_never

from treadle.commands import Breakpoint, Command, Configure, Go, Halt, Inspect, MapCache, SetBreakpoints
from treadle.debugging.breakpoints import Watch
from treadle.engine import Engine
from treadle.events import Continued, Event, Halted, Stepped


class Stepper:
    def __init__(self, engine: Engine):
        self.halted = False
        self._engine = engine
        self._breakpoints: Sequence[Breakpoint] = ()
        self._going = Go()
        self._watch = Watch()

    def obey(self, command: Command) -> list[Event]:
        engine, clock = self._engine, self._engine.clock
        match command:
            case Halt():
                return self._halt("paused")
            case Go():
                clock.start()
                self.halted, self._going = False, command
                self._watch_probabilities()
                return [Continued(clock.now(), clock.left_out_s)]
            case SetBreakpoints():
                self._breakpoints = command.breakpoints
                self._watch_probabilities()
            case Configure():
                engine.configure(max_batch=command.max_batch, drafts=command.drafts)
            case Inspect():
                answer = engine.inspect(command)
                return [answer] if self.halted else [answer, Continued(clock.now(), clock.left_out_s)]
            case MapCache():
                return [engine.cache_map()]
            case _:
                assert_never(command)
        return []

    def advance(self) -> list[Event]:
        """Runs a step, unless the engine is halted. Jobs are still queued, paused and cancelled then."""
        if self.halted:
            return self._engine.step(rows=False)
        events = self._engine.step()
        steps, until = self._going.steps, self._going.until
        if (self._breakpoints or until) and (hit := self._watch.first_hit(self._watched(), events)):
            return events + self._halt(hit[1], hit[0])
        if steps is not None and any(type(event) is Stepped for event in events):
            self._going = Go(steps - 1, until)
            if steps <= 1:
                return events + self._halt("stepped")
        return events

    def _watched(self) -> list[Breakpoint]:
        return [*self._breakpoints, *filter(None, [self._going.until])]

    def _watch_probabilities(self) -> None:
        self._engine.configure(probabilities=any(each.trigger == "prob" for each in self._watched()))

    def _halt(self, reason: str, job: int | None = None) -> list[Event]:
        self._engine.clock.stop()
        self.halted, self._going = True, Go()
        return [Halted(reason, job, self._engine.clock.now())]
