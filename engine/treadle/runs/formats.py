"""Tells what kind of prompt file some lines make, and refuses the kinds that would be misread."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Literal

from treadle.runs.errors import PromptFileError

Format = Literal["text", "JSONL"]

SAMPLE_LINES = 20
USE_INSTEAD = "Use plain text with one prompt a line, or JSONL with one object a line"

_OBJECT = re.compile(r'\s*\{\s*"')
# A bracket alone on its line, or an array of objects or strings. "[INST] hello" is a prompt.
_DOCUMENT = re.compile(r'\s*([\[{]\s*$|\[\s*\{\s*("|$)|\[\s*".*[\],"]\s*$)')
_COLUMN_NAME = re.compile(r"[\w-]*( [\w-]+)?")
_PROMPT_COLUMNS = {"prompt", "question", "instruction", "input", "text", "messages"}


def detect_format(name: str, lines: Sequence[tuple[int, str]]) -> Format:
    """`lines` are the file's lines that are not blank, each with its number."""
    suffix = PurePath(name).suffix.lower()
    sample = [line for _, line in lines[:SAMPLE_LINES]]
    if _DOCUMENT.match(sample[0]):
        raise PromptFileError(f"{name}: this is a JSON array, or JSON spread over lines. {USE_INSTEAD}")
    objects = sum(1 for line in sample if _OBJECT.match(line))
    if suffix in {".jsonl", ".ndjson", ".json"} or 2 * objects >= len(sample):
        return "JSONL"
    if suffix in {".csv", ".tsv"} or _is_table_header(sample[0]):
        raise PromptFileError(f"{name}: this is a CSV or TSV table. {USE_INSTEAD}")
    for number, line in lines:
        if line.strip() == "---":
            raise PromptFileError(
                f"{name}:{number}: `---` suggests prompts of several lines, which would be split. "
                f"{USE_INSTEAD}"
            )
    return "text"


def _is_table_header(line: str) -> bool:
    cells = [cell.strip(' "').lower() for cell in re.split(r"[,;\t]", line)]
    return len(cells) > 1 and all(map(_COLUMN_NAME.fullmatch, cells)) and bool(_PROMPT_COLUMNS & set(cells))
