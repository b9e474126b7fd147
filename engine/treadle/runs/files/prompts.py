"""Reads a prompt file of any format."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import PurePath
from typing import IO, Any

from treadle.request import Request, Unreadable
from treadle.runs.errors import PromptFileError
from treadle.runs.files import formats, tables
from treadle.runs.files.formats import FORMAT_NAMES, Format
from treadle.runs.files.layouts import OWN_LAYOUT, read_record
from treadle.runs.records import Row
from treadle.runs.schedule import Entry

MAX_FILE_BYTES = 1 << 30
_CHUNK_BYTES = 1 << 20
_NOT_READ = {
    ".yaml": "YAML",
    ".yml": "YAML",
    ".xlsx": "a workbook",
    ".xls": "a workbook",
    ".ods": "a workbook",
}


@dataclass(frozen=True)
class Reading:
    """How to read prompt files. None leaves it to their content."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the fields that a record does not give
    format: Format | None = None
    field: str | None = None


@dataclass(frozen=True)
class PromptSet:
    name: str
    recognised: str  # the format and layout, in words
    entries: list[Entry]

    @property
    def requests(self) -> list[Request | Unreadable]:
        return [entry.request for entry in self.entries]

    @property
    def extra_columns(self) -> list[str]:
        """The fields that travel as `meta`, in order of appearance."""
        return list(dict.fromkeys(name for entry in self.entries for name in entry.request.meta))


def read_bundled_set(reading: Reading) -> PromptSet:
    file = resources.files("treadle") / "prompts" / "stress.jsonl"
    return read_prompt_file(file, reading, name=file.name)


def read_prompt_file(file: Traversable, reading: Reading, name: str | None = None) -> PromptSet:
    # The name ends up in results, which must be valid UTF-8 even if a file's name is not.
    name = name or os.fsencode(str(file)).decode(errors="replace")
    try:
        with file.open("rb") as stream:
            return read_prompts(stream, reading, name)
    except OSError as error:
        raise PromptFileError(f"{name}: {error.strerror}") from None


def read_prompts(stream: IO[bytes], reading: Reading, name: str) -> PromptSet:
    """A bad record becomes an `Unreadable`; a file that is bad as a whole raises PromptFileError."""
    kind, rows = _rows(_unpacked(stream, name), reading, name)
    if reading.field and kind in {"text", "blocks"}:
        raise PromptFileError(f"{name}: --field names a column, but this is read as {FORMAT_NAMES[kind]}")
    entries, layouts = [], {}
    for row in rows:
        origin = f"{name}:{row.line}"
        if row.error:
            entries.append(Entry(Unreadable(error=row.error, origin=origin)))
            continue
        entry, layout = read_record(row.value, reading.defaults, origin, reading.field)
        entries.append(entry)
        layouts[layout] = True
    if not entries:
        raise PromptFileError(f"{name}: there are no prompts in it")
    named = [layout for layout in layouts if layout and layout != OWN_LAYOUT]
    return PromptSet(name, ", ".join([FORMAT_NAMES[kind], *named]), entries)


def _rows(data: bytes, reading: Reading, name: str) -> tuple[Format, Iterator[Row]]:
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    if reading.format == "parquet" or (not reading.format and data.startswith(b"PAR1") and b"\0" in data):
        return "parquet", tables.parquet_rows(data, name, MAX_FILE_BYTES)
    if suffix in _NOT_READ and not reading.format:
        raise PromptFileError(f"{name}: this is {_NOT_READ[suffix]}. Export the prompts as CSV or JSONL")
    text = _text(data, name)
    match kind := reading.format or formats.detect_format(suffix, text, reading.field):
        case "text":
            return kind, formats.text_rows(text)
        case "blocks":
            return kind, formats.block_rows(text)
        case "json":
            return kind, formats.json_rows(text, name, reading.field)
        case "jsonl":
            return kind, formats.jsonl_rows(text)
    return kind, tables.table_rows(text, name, reading.field)


def _unpacked(stream: IO[bytes], name: str) -> bytes:
    data = _within_limit(stream, name)
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return _within_limit(gzip.GzipFile(fileobj=io.BytesIO(data)), name)
    except (OSError, EOFError, zlib.error) as error:
        raise PromptFileError(f"{name}: this gzip file is damaged or cut off: {error}") from None


def _within_limit(stream: IO[bytes] | gzip.GzipFile, name: str) -> bytes:
    data = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        if data.write(chunk) and data.tell() > MAX_FILE_BYTES:
            raise PromptFileError(f"{name}: it holds more than {MAX_FILE_BYTES:,} bytes. Split it")
    return data.getvalue()


def _text(data: bytes, name: str) -> str:
    try:
        text, bad = data.decode("utf-8-sig"), data.find(b"\0")
    except UnicodeDecodeError as error:
        text, bad = "", error.start
    if bad >= 0:
        line = data.count(b"\n", 0, bad) + 1
        raise PromptFileError(
            f"{name}:{line}: this is not UTF-8 text, or it holds a NUL byte. If the file is in "
            "another encoding, save it as UTF-8; if it is an archive or binary, unpack or export it"
        )
    # Files joined with `cat` have a byte order mark wherever one of them began.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    if not text.strip():
        raise PromptFileError(f"{name}: there are no prompts in it")
    return text
