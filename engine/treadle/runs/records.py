"""What the readers of every format have in common."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from treadle.errors import RequestError, explained

Shape = TypeVar("Shape")

MAX_NESTING = 64
MAX_RECORD_CHARACTERS = 8_000_000
TOO_LONG = f"the record is longer than {MAX_RECORD_CHARACTERS:,} characters"
TOO_DEEP = f"the JSON is nested more than {MAX_NESTING} levels deep"


class Row(NamedTuple):
    """A record as its format holds it, or why it cannot be read."""

    line: int
    value: Any = None
    error: str | None = None


def parse_json(text: str) -> Any:
    """Decodes JSON of bounded size and depth, or raises RequestError."""
    if len(text) > MAX_RECORD_CHARACTERS:
        raise RequestError(TOO_LONG)
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise RequestError(not_json(error)) from None
    except RecursionError:
        raise RequestError(TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_NESTING and _depth(value) > MAX_NESTING:
        raise RequestError(TOO_DEEP)
    return value


def converted(fields: Mapping[str, Any], shape: type[Shape]) -> Shape:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise RequestError(explained(error)) from None


def json_row(line: int, text: str) -> Row:
    try:
        return Row(line, parse_json(text))
    except RequestError as error:
        return Row(line, error=str(error))


def not_json(error: msgspec.DecodeError) -> str:
    detail = str(error).removeprefix("JSON is malformed: ")
    return f"not valid JSON: {detail[:1].lower()}{detail[1:]}"


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
