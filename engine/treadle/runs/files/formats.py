"""Tells what kind of file some text is, and divides plain text and JSON into records."""

import re
from collections.abc import Iterator
from typing import Literal

import msgspec

from treadle.runs.errors import PromptFileError
from treadle.runs.files.layouts import PROMPT_COLUMNS, column_name
from treadle.runs.files.tables import find_header
from treadle.runs.records import MAX_RECORD_CHARACTERS, TOO_DEEP, TOO_LONG, Row, json_row, not_json

Format = Literal["text", "blocks", "json", "jsonl", "csv", "tsv", "parquet"]
FORMAT_NAMES: dict[Format, str] = {
    "text": "text, a prompt a line",
    "blocks": "text, with prompts divided by ---",
    "json": "JSON",
    "jsonl": "JSONL",
    "csv": "CSV",
    "tsv": "TSV",
    "parquet": "Parquet",
}

SAMPLE_LINES = 20
SAMPLE_CHARACTERS = 1_000_000
_OBJECT = re.compile(r"""\s*(\{\s*["']|\[\s*\{\s*"role")""")
# A bracket alone on its line, or an array of objects or strings. "[INST] hello" is a prompt.
_DOCUMENT = re.compile(r'\s*([\[{]\s*$|\[\s*\{\s*("|$)|\[\s*".*[\],"]\s*$|\{\s*".*[\[{,]\s*$)')
_DIVIDER = re.compile(r"[ \t]*---[ \t]*")
_COLUMN_NAME = re.compile(r"\w*")
_LISTS_OF_RECORDS = ("prompts", "questions", "data", "examples", "instances", "items", "rows", "requests")


def detect_format(suffix: str, text: str, field: str | None) -> Format:
    sample = [line for line in text.lstrip()[:SAMPLE_CHARACTERS].split("\n") if line.strip()][:SAMPLE_LINES]
    whole = [line for line in sample if _OBJECT.match(line) and line.rstrip().endswith(("}", "]"))]
    if len(sample) > 1 and 2 * len(whole) >= len(sample) and not sample[0].lstrip().startswith("["):
        return "jsonl"
    if len(sample) > 1 and len(whole) == len(sample):
        return "jsonl"
    if _DOCUMENT.match(sample[0]) or (suffix == ".json" and (len(sample) == 1 or not whole)):
        return "json"
    if suffix in {".jsonl", ".ndjson", ".json"} or 2 * sum(map(bool, map(_OBJECT.match, sample))) >= len(
        sample
    ):
        return "json" if len(sample) == 1 and whole and suffix != ".jsonl" else "jsonl"
    header = find_header(text, field)
    # Without a suffix to say so, only a row of several short names is a header.
    if suffix in {".csv", ".tsv"} or (header and (field or (header.sure and _names_only(header.names)))):
        return "tsv" if header and header.delimiter == "\t" else "csv"
    return "blocks" if any(_DIVIDER.fullmatch(line) for line in text.split("\n")) else "text"


def _names_only(names: list[str]) -> bool:
    return all(_COLUMN_NAME.fullmatch(name) and name.count("_") < 3 for name in names)


def text_rows(text: str) -> Iterator[Row]:
    return (_text_row(number, line.strip()) for number, line in _lines(text))


def block_rows(text: str) -> Iterator[Row]:
    first = 0
    block: list[str] = []
    for number, line in enumerate([*text.split("\n"), "---"], 1):
        if not _DIVIDER.fullmatch(line):
            if block or line.strip():
                first = first if block else number
                block.append(line.rstrip())
        elif block:
            yield _text_row(first, "\n".join(block).rstrip())
            block = []


def jsonl_rows(text: str) -> Iterator[Row]:
    return (json_row(number, line) for number, line in _lines(text))


def json_rows(text: str, name: str, field: str | None) -> Iterator[Row]:
    """An array of records, an object that holds one, a single record, or several in a row as jq prints."""
    data = text.encode()
    try:
        records = _records(data, field)
    except RecursionError:
        raise PromptFileError(f"{name}: {TOO_DEEP}") from None
    except msgspec.DecodeError as error:
        if not ("trailing characters" in str(error) and b"\n{" in data):
            offset = re.search(r" \(byte (\d+)\)", problem := not_json(error))
            line = data.count(b"\n", 0, int(offset[1]) if offset else len(data.rstrip())) + 1
            raise PromptFileError(
                f"{name}:{line}: {problem.replace(offset[0], '') if offset else problem}"
            ) from None
        records = [piece for piece in re.split(rb"\n(?=\{)", data) if piece.strip()]
    line, searched = 1, 0
    for record in records:
        start = data.index(record, searched)
        line += data.count(b"\n", searched, start)
        yield json_row(line, record.decode())
        line, searched = line + record.count(b"\n"), start + len(record)


def _records(data: bytes, field: str | None) -> list[bytes]:
    top = msgspec.json.decode(data, type=list[msgspec.Raw] | dict[str, msgspec.Raw])
    if isinstance(top, list):
        return [bytes(record) for record in top]
    names = {column_name(name): bytes(value) for name, value in top.items()}
    lists = [name for name in _LISTS_OF_RECORDS if names.get(name, b"").startswith(b"[")]
    own = {column_name(field)} if field else PROMPT_COLUMNS
    if len(lists) == 1 and not own.intersection(names.keys() - {*lists}):
        return _records(names[lists[0]], field)
    return [data.strip()]


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _text_row(line: int, text: str) -> Row:
    return Row(line, error=TOO_LONG) if len(text) > MAX_RECORD_CHARACTERS else Row(line, text)
