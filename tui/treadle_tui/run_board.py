"""The board of a run, which has a ticket for every job."""

from collections.abc import Sequence

from treadle.request import Request, Unreadable
from treadle.runs.run import Run
from treadle.runs.schedule import Addition, Entry, Ticket
from treadle_tui.board import Board
from treadle_tui.job import Job
from treadle_tui.ranks import Ranks

# More than any screen shows.
JOBS_REMEMBERED = 300


class RunBoard(Board):
    """Only jobs that the source holds are in memory.

    The others are made when they are asked for, from their ticket or from the results file, so a run of any
    length stays the same size.
    """

    def __init__(self, model: str, run: Run):
        total = len(run.tickets)
        self._stages = ["waiting"] * (total + 1)
        super().__init__(model, run.clock, total, self._stages, Ranks.for_run(total))
        self.run = run
        self._measure(run.tickets)
        self._remembered: dict[int, Job] = {}
        for number in filter(run.ledger.has, range(1, total + 1)):
            self._resumed(number)

    def add(self, entries: Sequence[Entry], kind: Addition) -> range:
        numbers = self.run.add(entries, kind)
        if self.over and self.ready:
            self._idle_s += self.clock() - max(self._last_finish, self.ready.time)
        self.total += len(numbers)
        self.stages["waiting"] += len(numbers)
        self._stages += ["waiting"] * len(numbers)
        self.ranks.grow(len(numbers))
        self._measure(self.run.tickets[-len(numbers) :])
        self.on_growth(numbers)
        return numbers

    def added(self, number: int) -> str | None:
        return self.run.tickets[number - 1].added

    def job(self, number: int) -> Job:
        if job := self._live.get(number) or self._remembered.get(number):
            return job
        if not self.total:  # as a chat begins
            return Job(number, "", Unreadable(error=""))
        ticket = self.run.tickets[number - 1]
        if self.stage_of[number] == "waiting":
            return Job(number, ticket.id, ticket.request)
        return self._remember(Job.finished_earlier(number, ticket, self.run.ledger.read(number)))

    def given(self, number: int) -> Request | Unreadable:
        return self.run.tickets[number - 1].request

    def words(self, number: int) -> str:
        ticket = self.run.tickets[number - 1]
        parts = (self._live.get(number) or Job(number, ticket.id, ticket.request)).words()
        if number not in self._live and self.stage_of[number] != "waiting":
            record = self.run.ledger.read(number)
            parts += [record.text, record.error or ""]
        return "\n".join(parts)

    def why_held(self, number: int) -> str:
        return self.run.why_held(number)

    def headline(self) -> str:
        levels, level = self.run.ledger.load.levels, self.run.level
        return f"level {level + 1}/{len(levels)}: {levels[level]}" if len(levels) > 1 else ""

    def _measure(self, tickets: Sequence[Ticket]) -> None:
        requests = [ticket.request for ticket in tickets]
        self.longest_id = max([self.longest_id, *(len(request.id or "") for request in requests)])
        self.most_samples = max(
            [self.most_samples, *(each.n for each in requests if isinstance(each, Request))]
        )

    def _remember(self, job: Job) -> Job:
        if len(self._remembered) == JOBS_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        self._remembered[job.number] = job
        return job

    def _resumed(self, number: int) -> None:
        record = self.run.ledger.read(number)
        self.finished += 1
        self.longest_prompt = max(self.longest_prompt, record.prompt_tokens)
        if isinstance(limit := record.request.get("max_new_tokens"), int):
            self.longest_output = max(self.longest_output, limit)
        self.most_replicas = max(self.most_replicas, record.replica or 0)
        self.ranks.finish(number, record)
        self._set_stage(number, record.finish_reason)
