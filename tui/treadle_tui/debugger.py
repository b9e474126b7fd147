"""Halts and steps the engine, and keeps its answers. The dashboard and `--ui step` both work through this."""

from collections.abc import Callable, Sequence

from treadle.commands import Breakpoint, Command, Configure, Go, Halt, Inspect, MapCache, SetBreakpoints
from treadle.errors import OptionError
from treadle.events import CacheMap, Continued, Event, Generated, Halted, Inspection
from treadle_tui.board import Board
from treadle_tui.history import History, Step
from treadle_tui.job import Job

MAP_EVERY_S = 0.5


class Debugger:
    def __init__(self, send: Callable[[Command], None], board: Board):
        self.history = History()
        self.halted: Halted | None = None
        self.halts = self.answers = 0
        self.halting = False  # a halt is due: it was asked for, or some steps were
        self.until: Breakpoint | None = None
        self.breakpoints: list[Breakpoint] = []
        self.drafting = True
        self.looking_at: int | None = None  # an earlier step's number
        self._send, self._board = send, board
        self._counting = False
        self._steps_owed = 0  # asked for before the last ones were done
        self._inspection: Inspection | None = None  # its key is its job's number
        self._inspected: object = None  # the state in which that job was
        self._inspecting = False
        self._map: CacheMap | None = None
        self._mapped: object = None
        self._mapped_at = 0.0
        self._mapping = False

    @property
    def unavailable(self) -> str:
        """Why the source will not obey, or ""."""
        if (ready := self._board.ready) and (ready.engine.url or ready.replicas):
            return (
                f"{'a server' if ready.engine.url else 'a replica'} cannot be debugged; run it here instead"
            )
        return ""

    @property
    def answer_due(self) -> bool:
        return self.halting or bool(self.until) or self._inspecting or self._mapping

    @property
    def step_in_view(self) -> Step | None:
        return self.history.step(self.looking_at or self.history.last_number)

    def fold(self, events: Sequence[Event]) -> None:
        self.history.fold(events)
        for event in events:
            if type(event) is Generated:
                continue
            self.answers += isinstance(event, Halted | Inspection | CacheMap)
            if type(event) is Halted:
                self._halted(event)
            elif type(event) is Continued:
                self.halted = None
            elif type(event) is Inspection:
                self._inspection, self._inspecting = event, False
            elif type(event) is CacheMap:
                self._map, self._mapping = event, False
        if self.halting and self.unavailable:  # it was asked before the source had said what it is
            self.halting = self._counting = False
        if self._counting and self._board.over:  # the jobs ran out before the steps did
            self.halt()

    def halt(self) -> None:
        self._command(Halt())
        self.halting, self._counting, self._steps_owed = True, False, 0

    def go(self, steps: int | None = None, until: Breakpoint | None = None) -> None:
        self._command(Go(steps, until))
        self.halted, self.halting, self.until = None, steps is not None, until
        self.looking_at, self._counting, self._steps_owed = None, self.halting, 0

    def step(self, count: int = 1) -> None:
        if self.halting:
            self._steps_owed += count
        else:
            self.go(count)

    def look(self, steps: int) -> None:
        """At a step that much later than the one in view."""
        if (shown := self.step_in_view) and (step := self.history.step(shown.stepped.step + steps)):
            self.looking_at = None if step is self.history.steps[-1] else step.stepped.step

    def set_breakpoints(self, breakpoints: Sequence[Breakpoint]) -> None:
        self._command(SetBreakpoints(tuple(breakpoints)))
        self.breakpoints = list(breakpoints)

    def configure(self, *, max_batch: int | None = None, drafts: bool | None = None) -> None:
        self._command(Configure(max_batch=max_batch, drafts=drafts))
        self.drafting = self.drafting if drafts is None else drafts

    def changes(self) -> dict[int, str]:
        """During a halt, the jobs of the last step, each with the text that it gained."""
        if not (self.halted and self.history.steps) or self.looking_at:
            return {}
        step = self.history.steps[-1]
        gained = {event.job: event.text for event in step.events if type(event) is Generated}
        return {job: gained.get(job, "") for job, *_ in step.stepped.batch}

    def inspection(self, job: Job) -> Inspection | None:
        """The job's latest, asking for another if it is due. A running engine is not asked at each token."""
        if job.queued_at is None and not job.result:
            return Inspection(job.number, error=f"job {job.number} has not reached the engine yet")
        progress = job.last_token_at if self.halted else bool(job.new_tokens)
        state = job.number, "ended" if job.result else progress
        if state != self._inspected and self._board.ready and not (self._inspecting or self.halting):
            order = Inspect(key=job.number, job=job.number)
            if job.result and (ending := self.history.ending(job.number)) and ending.result.request:
                order = ending.result.inspection_order(job.number)  # a server keeps no other copy
            self._command(order)
            self._inspected, self._inspecting = state, True
        return self._inspection if self._inspection and self._inspection.key == job.number else None

    def cache_map(self) -> CacheMap | None:
        """The latest, asking for another if it is due."""
        board = self._board
        state, now = (self.history.last_number, board.running), board.clock()
        due = self.halted or not board.running or now - self._mapped_at >= MAP_EVERY_S
        if state != self._mapped and due and board.ready and not self._mapping:
            self._command(MapCache())
            self._mapped, self._mapped_at, self._mapping = state, now, True
        return self._map

    def _halted(self, event: Halted) -> None:
        self.halted, self.until = event, None
        self.halting = self._counting = False
        self.halts += 1
        owed, self._steps_owed = self._steps_owed, 0
        if owed and event.reason in {"stepped", "paused"} and not self._board.over:
            self.go(owed)

    def _command(self, command: Command) -> None:
        if self.unavailable:
            raise OptionError(self.unavailable)
        self._send(command)
