"""Finds what an earlier sitting has finished, and refuses to mix two different runs."""

import secrets
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from treadle.errors import OptionError
from treadle.events import Provenance, Result
from treadle.options import Options
from treadle.request import SAMPLING_FIELDS, Request
from treadle.runs.additions import Additions
from treadle.runs.compare import shared_length
from treadle.runs.errors import OutputFileError, ResumeError
from treadle.runs.results import Place, Record, ResultsFile, Span
from treadle.runs.schedule import MAX_JOBS, Addition, Entry, Load, Ticket, as_json, given_fields, schedule

# These change how fast tokens come, but not which. The engine's own account covers the device.
_FREE_OPTIONS = {"threads", "max_batch", "cache_tokens", "step_tokens", "draft", "device", "gpu_split"}
_PROBE = {"max_new_tokens": 1, "min_new_tokens": 0}
_WAY_OUT = "Choose another file with -o, or pass --overwrite to start again"
VALUE_CHARACTERS = 60
DATE_TOKENS = 10


def engine_settings(options: Options) -> dict[str, Any]:
    """The options that can change a token.

    Leaving out defaults lets a version that has more settings resume the files of one that had fewer.
    """
    usual = asdict(Options())
    given = {name: value for name, value in asdict(options).items() if value != usual[name]}
    return as_json({name: value for name, value in given.items() if name not in _FREE_OPTIONS})


def run_settings(options: Options, defaults: Mapping[str, Any], load: Load) -> dict[str, Any]:
    """What must stay the same for as long as a results file is added to, by the flags' names."""
    settings = engine_settings(options)
    if (system := defaults.get("system")) is not None:
        settings["system"] = system
    if load.burstiness != Load().burstiness:
        settings["burstiness"] = str(load.burstiness)  # JSON has no infinity
    for name in ("request_rate", "max_concurrency"):
        if any(limits := [getattr(level, name) for level in load.levels]):
            settings[name] = limits if len(set(limits)) > 1 else limits[0]
    return settings | given_fields(Request.from_fields(defaults))


def probe_of(request: Request) -> Request:
    """A job that shows how the source would prepare this request now, for the price of one token."""
    return replace(request, **_PROBE)


class Ledger:
    """Which of a run's jobs are in its results file, and where. Jobs are numbered from 1."""

    def __init__(
        self,
        file: ResultsFile,
        tickets: list[Ticket],
        load: Load,
        settings: dict[str, Any],
        retry_errors: bool = False,
        one_sitting: bool = False,
    ):
        self.resumable = file.resumable and not one_sitting
        self.file, self.tickets, self.load = file, tickets, load
        self._last_position = max((ticket.position for ticket in tickets), default=0)
        self._place = Place(id=secrets.token_hex(8), settings=settings)
        self._additions = Additions(file.path) if self.resumable else None
        keys = {ticket.key for ticket in tickets} if retry_errors else set()

        def retried(record: Record) -> bool:
            # A bad line gets another key once it is mended, and its old error holds no text to lose.
            failed = retry_errors and not (record.completed or record.run.added)
            return failed and (record.key in keys or not record.text)

        try:
            to_retry = self._match(retried)
            if self.strays and not self.done and keys.isdisjoint(to_retry):
                raise ResumeError(f"{file.name} holds the results of other prompts. {_WAY_OUT}")
            if to_retry:
                file.keep_only(lambda record: not retried(record))
                self._match(retried)
            self._restore_additions()
        except OutputFileError as error:
            raise OutputFileError(f"{error}. {_WAY_OUT}") from None
        self.resumed = self.done

    @property
    def next_position(self) -> int:
        return self._last_position + 1

    @property
    def run_id(self) -> str:
        return self._place.id

    def has(self, job: int) -> bool:
        return self._lengths[job] > 0

    def read(self, job: int) -> Record:
        return self.file.read(Span(self._starts[job], self._lengths[job]))

    def add(self, entries: Sequence[Entry], kind: Addition, level: int) -> range:
        """Puts more jobs after the last. A later sitting runs those that are still unfinished."""
        before, tickets = len(self.tickets), schedule(entries, Load(), self.next_position)
        if before + len(tickets) > MAX_JOBS:
            raise OptionError(f"a run holds at most {MAX_JOBS:,} jobs")
        copies: Counter[str] = Counter()  # so that a file that runs twice gets other seeds
        for each in self.tickets if kind == "file" else ():
            copies[each.content] = max(copies[each.content], each.occurrence + 1)
        tickets = [
            replace(each, occurrence=each.occurrence + copies[each.content], level=level, added=kind)
            for each in tickets
        ]
        if self._additions:
            self._additions.append(self.run_id, tickets)
        if self.done == before:
            self._place = replace(self._place, spell=self._place.spell + 1)
        self._last_position += len(entries)
        return self._extend(tickets)

    def close(self) -> None:
        """Keeps the added jobs only if a later sitting can have some of them to run."""
        added = [job for job, ticket in enumerate(self.tickets, 1) if ticket.added]
        # A file that was to be overwritten still holds its earlier run, until there is a new result.
        spent = bool(added) if self.file.empty else all(map(self.has, added))
        if self._additions and spent:
            self._additions.remove()

    def write(self, finished: Sequence[tuple[int, Result, bool]]) -> None:
        """Takes each job with its result, and whether it was ever paused."""
        spans = self.file.append([self._record(*each) for each in finished])
        for (job, _, _), span in zip(finished, spans, strict=True):
            self._starts[job], self._lengths[job] = span
        self.done += len(finished)

    def check_engine(self, engine: Provenance) -> None:
        if earlier := self._engine:
            # A model may be moved, and Treadle updated. The probe sees whether that changed anything.
            before, now = (
                asdict(replace(each, model="", checkpoint="", version="")) for each in (earlier, engine)
            )
            changes = _changes(before, now, "{}")
            # Of a server's model there may be only the name.
            if (earlier.checkpoint or earlier.model) != (engine.checkpoint or engine.model):
                other_model = f"--model was {earlier.model} and is now {engine.model}"
                other_files = "the model's weights, configuration, tokenizer or chat template have changed"
                changes.insert(0, other_files if earlier.model == engine.model else other_model)
            self._refuse(changes)

    def check_model_name(self, model: str) -> None:
        """For a file with nothing left to run, where no engine starts to show its checkpoint."""
        if model and self._engine and self._engine.model != model:
            self._refuse([f"--model was {self._engine.model} and is now {model}"])

    def check_probe(self, job: int, result: Result) -> None:
        """Takes one of `probes`, and the result of `probe_of` its request."""
        if result.error:
            return
        earlier, resolved = self.read(job), as_json(result.request)
        names = earlier.request.keys() & resolved.keys() & {*SAMPLING_FIELDS}
        before, now = ({name: fields[name] for name in names} for fields in (earlier.request, resolved))
        changes = _changes(before, now, "the model's default {}")
        if earlier.adapter != result.adapter:
            changes.append(f"the adapter {resolved.get('lora')} has changed")
        # Where a prompt is cut depends on the room left for its answer, which is less for the probe.
        if _prompts_differ(earlier, result) and not resolved.get("truncate_prompt_tokens"):
            changes.append(f"the chat template or tokenizer now gives job {earlier.id} another prompt")
        self._refuse(changes)

    def _match(self, retried: Callable[[Record], bool]) -> list[object]:
        """Returns the keys of the results to retry."""
        self._starts, self._lengths = (array("q", bytes(8 * (len(self.tickets) + 1))) for _ in range(2))
        self._engine: Provenance | None = None
        self.done = 0
        self.strays = 0  # results of jobs that are not in this run
        self.probes: dict[str | None, int] = {}  # a finished job for each adapter, and for none
        jobs, to_retry = None, list[object]()
        for span, record in self.file.scan():
            jobs = jobs or {ticket.key: job for job, ticket in enumerate(self.tickets, 1)}
            sitting = max(self._place.sitting, record.run.sitting + 1)
            self._place = replace(self._place, id=record.run.id or self._place.id, sitting=sitting)
            self._last_position = max(self._last_position, record.run.position)
            if retried(record):
                to_retry.append(record.key)
                continue
            if record.run.settings != self._place.settings:
                self._refuse(_changes(record.run.settings, self._place.settings, "--{}"))
            self._engine = record.engine
            if record.run.added:
                continue
            if (job := jobs.get(record.key)) and not self.has(job):
                self._take(job, span, record)
            else:
                self.strays += 1
        return to_retry

    def _restore_additions(self) -> None:
        """A prompt's finished samples and turns come back too, since a later turn follows from them."""
        if self.file.empty or not (self._additions and (tickets := self._additions.read(self.run_id))):
            return
        self._last_position = max(self._last_position, tickets[-1].position)
        spans = {
            (record.run.position, record.choice, record.run.turn): span
            for span, record in self.file.scan()
            if record.run.added
        }
        found = [(each, spans.get((each.position, each.choice, each.turn))) for each in tickets]
        unfinished = {ticket.position for ticket, span in found if not span}
        for ticket, span in found:
            if ticket.position in unfinished:
                [job] = self._extend([replace(ticket, level=min(ticket.level, len(self.load.levels) - 1))])
                if span:
                    self._starts[job], self._lengths[job] = span
                    self.done += 1

    def _extend(self, tickets: list[Ticket]) -> range:
        for column in (self._starts, self._lengths):  # first, since another thread watches the tickets
            column.frombytes(bytes(8 * len(tickets)))
        self.tickets += tickets
        return range(len(self.tickets) - len(tickets) + 1, len(self.tickets) + 1)

    def _take(self, job: int, span: Span, record: Record) -> None:
        ticket = self.tickets[job - 1]
        if record.run.fields != (fields := given_fields(ticket.request)):
            changes = _changes(record.run.fields, fields, "`{}`")
            self._refuse(f"{change} at {ticket.request.origin}" for change in changes)
        self._starts[job], self._lengths[job] = span
        self.done += 1
        # Only a prompt that is text shows the tokenizer, and only one that is not raw the template.
        if record.completed and ticket.turn == 1:
            templated = not (record.request.get("raw") or "token_ids" in record.request)
            if templated or record.adapter not in self.probes:
                self.probes[record.adapter] = job

    def _record(self, job: int, result: Result, paused: bool) -> Record:
        ticket = self.tickets[job - 1]
        place = replace(
            self._place,
            position=ticket.position,
            turn=ticket.turn,
            content=ticket.content,
            level=ticket.level,
            load=self.load.levels[ticket.level],
            paused=paused,
            added=ticket.added,
            fields=given_fields(ticket.request),
        )
        own: dict[str, Any] = {"occurrence": ticket.occurrence, "choice": ticket.choice, "run": place}
        return Record(**asdict(result) | own)

    def _refuse(self, changes: Iterable[str]) -> None:
        if listed := "; ".join(changes):
            raise ResumeError(f"{self.file.name} was made with other settings: {listed}. {_WAY_OUT}")


def _prompts_differ(earlier: Result, now: Result) -> bool:
    """Some chat templates write today's date, which changes in an unbroken run too."""
    one, other = earlier.prompt_token_ids, now.prompt_token_ids
    if one == other or date.fromtimestamp(earlier.released_at) == date.fromtimestamp(now.released_at):
        return one != other
    shared = shared_length(one, other) + shared_length(one[::-1], other[::-1])
    return max(len(one), len(other)) - shared > DATE_TOKENS


def _changes(before: Mapping[str, Any], now: Mapping[str, Any], pattern: str) -> list[str]:
    def shown(value: Any) -> str:
        text = "the default" if value is None else msgspec.json.encode(value).decode()
        return text if len(text) <= VALUE_CHARACTERS else text[:VALUE_CHARACTERS] + "…"

    def label(name: str) -> str:
        return pattern.format(name.replace("_", "-") if pattern.startswith("--") else name)

    return [
        f"{label(name)} was {shown(before.get(name))} and is now {shown(now.get(name))}"
        for name in sorted({*before, *now})
        if before.get(name) != now.get(name)
    ]
