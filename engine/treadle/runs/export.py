"""A results file in input order, in the forms that other programs read."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from treadle.runs.results import Record, Results

ExportFormat = Literal["jsonl", "openai", "csv"]

_CSV_NAMES = ("id", "occurrence", "choice")
_CSV_FIGURES = (
    "text",
    "finish_reason",
    "error",
    "prompt_tokens",
    "cached_tokens",
    "new_tokens",
    "queue_s",
    "prefill_s",
    "decode_s",
)
_FORMULA_SIGNS = tuple("=+-@＝＋－＠")


def export(results: Results, kind: ExportFormat) -> Iterator[bytes]:
    """Only the order is held in memory."""
    order = []
    columns: dict[str, None] = {}
    for span, record in results.scan():
        order.append((record.input_order, span))
        columns |= dict.fromkeys(record.meta)
    spans = [span for _, span in sorted(order)]
    if kind == "jsonl":
        return (results.line(span) + b"\n" for span in spans)
    records = map(results.read, spans)
    return _csv(records, list(columns)) if kind == "csv" else _openai(records)


def _csv(records: Iterator[Record], columns: list[str]) -> Iterator[bytes]:
    def line(cells: list[Any]) -> bytes:
        csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(map(_cell, cells))
        return text.getvalue().encode()

    own = [*_CSV_NAMES, "level", "prompt", *_CSV_FIGURES]
    yield b"\xef\xbb\xbf"  # or Excel takes the file for a legacy encoding
    yield line(own + [f"meta.{name}" if name in own else name for name in columns])
    for record in records:
        names, figures = ([record.told(name) for name in part] for part in (_CSV_NAMES, _CSV_FIGURES))
        yield line([*names, str(record.run.load), _prompt(record), *figures, *map(record.meta.get, columns)])


def _prompt(record: Record) -> Any:
    match record.request.get("messages"):
        case [*_, dict() as last]:
            return last.get("content")
    return record.request.get("prompt") or record.request.get("token_ids")


def _cell(value: Any) -> Any:
    """An apostrophe tells a spreadsheet that what would be a formula is text."""
    if value is None or type(value) in {int, float}:
        return value
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return f"'{text}" if text.lstrip().startswith(_FORMULA_SIGNS) or text.startswith(("\t", "\r")) else text


def _openai(records: Iterator[Record]) -> Iterator[bytes]:
    number = itertools.count(1)
    for _, jobs in itertools.groupby(records, key=_request):
        for _, turn in itertools.groupby(sorted(jobs, key=_turn), key=_turn):
            yield msgspec.json.encode(_batch_line(next(number), list(turn))) + b"\n"


def _request(record: Record) -> tuple[object, ...]:
    """What the choices and turns of one request share."""
    return (
        record.run.level,
        record.occurrence,
        record.run.position,
        record.id.removesuffix(f"/{record.run.turn}" * (record.run.turn > 1)),
    )


def _turn(record: Record) -> int:
    return record.run.turn


def _batch_line(number: int, choices: list[Record]) -> dict[str, Any]:
    first = choices[0]
    line = {"id": f"batch_req_{number}", "custom_id": first.id, "response": None, "error": None}
    if not (completed := [record for record in choices if record.completed]):
        return line | {"error": {"code": first.finish_reason, "message": first.error or "it was cancelled"}}
    first = completed[0]
    chat = not (first.request.get("raw") and "prompt" in first.request) and "token_ids" not in first.request
    new_tokens = sum(record.new_tokens for record in completed)
    usage = {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": new_tokens,
        "total_tokens": first.prompt_tokens + new_tokens,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
    }
    body = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{number}",
        "object": "chat.completion" if chat else "text_completion",
        "created": int(first.released_at),
        "model": first.engine.model,
        "choices": [_choice(record, chat) for record in completed],
        "usage": usage,
    }
    if "new_tokens" in first.absent:
        del body["usage"]
    elif "cached_tokens" in first.absent:
        del usage["prompt_tokens_details"]
    return line | {"response": {"status_code": 200, "request_id": f"req_{number}", "body": body}}


def _choice(record: Record, chat: bool) -> dict[str, Any]:
    answer = {"message": {"role": "assistant", "content": record.text}} if chat else {"text": record.text}
    reason = "length" if record.finish_reason == "length" else "stop"
    return {"index": record.choice, **answer, "logprobs": None, "finish_reason": reason}
