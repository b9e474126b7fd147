"""`treadle replay`: runs one recorded job alone, and compares its tokens with the record."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from treadle.errors import OptionError
from treadle.events import Result
from treadle.options import Options
from treadle.request import Request
from treadle.runs.compare import shared_length
from treadle.runs.results import Record, Results, ResultsFile
from treadle.runs.resume import Ledger
from treadle.runs.run import Run
from treadle.runs.schedule import Entry, Load, schedule
from treadle.worker import Worker
from treadle_tui import terminal
from treadle_tui.session import ExitStatus, Session
from treadle_tui.terminal import Interruption
from treadle_tui.text import counted
from treadle_tui.watching import Watching

CUT_SHORT = {"cancelled", "callback"}
# A job that was cut short runs this much further, since a ban can take tokens back.
TOKENS_BEYOND = 64
EXCERPT_CHARACTERS = 40


def find(path: Path, id: str, wanted: Mapping[str, int | None]) -> Record:
    """`wanted` may narrow it down by `choice`, `occurrence`, `level` and `position`."""

    def place(record: Record) -> dict[str, int]:
        own = {"choice": record.choice, "occurrence": record.occurrence}
        return own | {"level": record.run.level, "position": record.run.position}

    with Results.open(path) as results:
        named = [record for record in results if record.id == id]
    found = [
        each for each in named if all(wanted.get(name) in {None, at} for name, at in place(each).items())
    ]
    if not found:
        narrowed = "".join(f", {name} {value}" for name, value in wanted.items() if value is not None)
        raise OptionError(f"{path} has no result with the id {id}{narrowed}")
    record = min(found, key=lambda each: each.input_order)
    if len(found) > 1:
        flags = " ".join(f"--{name} {value}" for name, value in place(record).items())
        terminal.tell(f"{len(found):,} results have this id; replaying that of {flags}")
    if record.engine.url:
        raise OptionError(f"job {id} ran on a server, and only Treadle's own engine replays")
    if not record.request:
        raise OptionError(f"job {id} never ran: {record.error or record.finish_reason}")
    return record


def replay(record: Record, model: str | None, overrides: Mapping[str, Any], watching: Watching) -> ExitStatus:
    model, options = model or record.engine.model, _options(record, overrides)
    tickets = schedule([Entry(_request(record, model, options))], Load())
    with ResultsFile(Path(os.devnull)) as file, Interruption() as interruption:
        ledger = Ledger(file, tickets, Load(), {})
        show = watching.view()
        session = Session(Run(Worker(model, options), ledger), model)
        watching.watch(session, options, show, interruption)
        if failure := session.board.failure:
            terminal.complain(failure.message)
            return session.exit_status
        if not ledger.has(1) or (result := ledger.read(1)).finish_reason == "cancelled":
            terminal.tell("Stopped before the job had finished.")
            return ExitStatus.INTERRUPTED
    return _verdict(record, result)


def _options(record: Record, overrides: Mapping[str, Any]) -> Options:
    engine = record.engine
    fields = {name: value for name, value in record.run.settings.items() if name in Options.__struct_fields__}
    fields |= {name: getattr(engine, name) for name in ("weights", "kv", "rope_scale", "rope_alpha")}
    fields["backend"] = "reference" if engine.backend == "reference" else "native"
    fields["device"] = "cpu" if engine.backend == "cpu" else "auto"
    fields |= {name: value for name, value in overrides.items() if value is not None}
    try:
        return msgspec.convert(fields, Options)
    except msgspec.ValidationError as error:
        raise OptionError(f"job {record.id} cannot be set up again: {error}") from None


def _request(record: Record, model: str, options: Options) -> Request:
    from treadle.checkpoint import Checkpoint
    from treadle.preparation import Preparer

    request = replace(Request.from_fields(record.request), id=record.id, meta=record.meta)
    if request.n > 1:
        request = replace(request, choice=record.choice)
    if record.finish_reason in CUT_SHORT and request.num_beams == 1:
        enough = max(
            record.new_tokens + TOKENS_BEYOND, request.min_new_tokens, len(request.forced_tokens) + 1
        )
        request = replace(request, max_new_tokens=min(request.max_new_tokens, enough))
    prepared = Preparer(Checkpoint.open(model, lambda _: None, options), seed=0).prepare(request)
    if prepared.token_ids == record.prompt_token_ids:
        return request
    terminal.tell("the prompt now comes out as other tokens, so the recorded ones are used")
    ids = record.prompt_token_ids + ([] if prepared.healed is None else [prepared.healed])
    return replace(request, token_ids=ids, prompt=None, messages=None, system=None, raw=False, add_bos=None)


def _verdict(record: Record, result: Result) -> ExitStatus:
    before, now = (asdict(each.engine) | {"adapter": each.adapter} for each in (record, result))
    for name in before:
        if before[name] != now[name]:
            terminal.tell(f"{name} differs: it was {before[name]} and is now {now[name]}")
    if not record.engine.replayable:
        terminal.tell("the job ran with settings that give up exact replay")
    recorded, cut_short = record.token_ids, record.finish_reason in CUT_SHORT
    tokens = result.token_ids[: len(recorded)] if cut_short else result.token_ids
    if tokens == recorded and bool(result.error) == bool(record.error):
        ending = f", as far as it went before it ended as {record.finish_reason}" if cut_short else ""
        terminal.tell(f"job {record.id} replayed exactly: the same {counted(len(recorded), 'token')}{ending}")
        return ExitStatus.FINISHED
    same, at = shared_length(tokens, recorded), shared_length(record.text, result.text)
    terminal.tell(f"job {record.id} differs from its record at token {same + 1}")
    for name, each in (("recorded", record), ("replayed", result)):
        rest = each.error or repr(each.text[at : at + EXCERPT_CHARACTERS])
        terminal.tell(f"  {name}: {each.token_ids[same : same + 1] or 'the end'} {rest}")
    return ExitStatus.SOME_FAILED
