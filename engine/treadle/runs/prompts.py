"""Reads prompt files: plain text with a prompt a line, and JSONL."""

import io
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from importlib.resources.abc import Traversable
from typing import IO, Any

from treadle.request import Request, Unreadable
from treadle.runs.errors import PromptFileError
from treadle.runs.formats import Format, detect_format
from treadle.runs.records import request_from_json, request_from_record

MAX_RECORD_CHARACTERS = 8_000_000

# NUL, and what `surrogateescape` makes of bytes that are not UTF-8.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class PromptSet:
    name: str
    format: Format
    requests: list[Request | Unreadable]

    @property
    def extra_columns(self) -> list[str]:
        """The fields that travel as `meta`, in order of appearance."""
        return list(dict.fromkeys(name for request in self.requests for name in request.meta))


def read_bundled_set(defaults: Mapping[str, Any]) -> PromptSet:
    file = resources.files("treadle") / "prompts" / "stress.jsonl"
    return read_prompt_file(file, defaults, name=file.name)


def read_prompt_file(file: Traversable, defaults: Mapping[str, Any], name: str | None = None) -> PromptSet:
    # The name ends up in results, which must be valid UTF-8 even if a file's name is not.
    name = name or os.fsencode(str(file)).decode(errors="replace")
    try:
        with file.open("rb") as stream:
            return read_prompts(stream, defaults, name)
    except OSError as error:
        raise PromptFileError(f"{name}: {error.strerror}") from None


def read_prompts(stream: IO[bytes], defaults: Mapping[str, Any], name: str) -> PromptSet:
    """A bad record becomes an `Unreadable`; a file that is bad as a whole raises PromptFileError."""
    lines = list(_numbered_lines(stream, name))
    if not lines:
        raise PromptFileError(f"{name}: there are no prompts in it")
    kind = detect_format(name, lines)
    return PromptSet(name, kind, [_request(line, kind, defaults, f"{name}:{n}") for n, line in lines])


def _request(line: str, kind: Format, defaults: Mapping[str, Any], origin: str) -> Request | Unreadable:
    if len(line) > MAX_RECORD_CHARACTERS:
        error = f"the line is longer than {MAX_RECORD_CHARACTERS:,} characters"
        return Unreadable(error=error, origin=origin)
    if kind == "JSONL":
        return request_from_json(line, defaults, origin)
    return request_from_record({"prompt": line.strip()}, defaults, origin)


def _numbered_lines(stream: IO[bytes], name: str) -> Iterator[tuple[int, str]]:
    """Lines that are not blank. An oversized one is cut just past the limit, so it is never held whole."""
    text = io.TextIOWrapper(stream, encoding="utf-8", errors="surrogateescape")
    for number in itertools.count(1):
        line = piece = text.readline(MAX_RECORD_CHARACTERS + 1)
        if not line:
            return
        if _NOT_TEXT.search(line):
            raise PromptFileError(
                f"{name}:{number}: this is not UTF-8 text, or it holds a NUL byte. If the file is in "
                "another encoding, save it as UTF-8; if it is compressed or binary, unpack or export it"
            )
        while piece and not piece.endswith("\n"):
            piece = text.readline(MAX_RECORD_CHARACTERS)
        # Files joined with `cat` have a byte order mark wherever one of them began.
        line = line.removesuffix("\n").removeprefix("\ufeff")
        if line.strip():
            yield number, line
