"""Turns one record of a prompt file into a request."""

from collections.abc import Mapping
from typing import Any

import msgspec

from treadle.errors import RequestError
from treadle.request import FIELDS, PROMPT_FIELDS, Request, Unreadable

MAX_NESTING = 64


def parse_json(text: str) -> Any:
    """Decodes JSON of bounded depth, or raises RequestError."""
    too_deep = RequestError(f"the JSON is nested more than {MAX_NESTING} levels deep")
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        detail = str(error).removeprefix("JSON is malformed: ")
        raise RequestError(f"not valid JSON: {detail[:1].lower()}{detail[1:]}") from None
    except RecursionError:
        raise too_deep from None
    if text.count("[") + text.count("{") > MAX_NESTING and _depth(value) > MAX_NESTING:
        raise too_deep
    return value


def request_from_json(line: str, defaults: Mapping[str, Any], origin: str) -> Request | Unreadable:
    try:
        record = parse_json(line)
    except RequestError as error:
        return Unreadable(error=str(error), origin=origin)
    if not isinstance(record, dict):
        return Unreadable(error='expected a JSON object, such as {"prompt": "Hello"}', origin=origin)
    return request_from_record(record, defaults, origin)


def request_from_record(
    record: Mapping[str, Any], defaults: Mapping[str, Any], origin: str
) -> Request | Unreadable:
    """The record's own fields win over `defaults`; a null counts as not given."""
    fields = {**record, **{name: value for name, value in defaults.items() if record.get(name) is None}}
    if type(fields.get("id")) is int:
        fields["id"] = str(fields["id"])
    if _ends_with_answer(fields.get("messages")):
        fields["messages"] = fields["messages"][:-1]
    try:
        if all(fields.get(name) is None for name in PROMPT_FIELDS):
            found = ", ".join(name for name, value in record.items() if value is not None) or "no fields"
            raise RequestError(f"no `prompt`, `messages` or `token_ids`; the record has {found}")
        return Request.from_fields(fields, origin)
    except RequestError as error:
        return Unreadable(
            error=str(error),
            id=fields["id"] if isinstance(fields.get("id"), str) else None,
            meta={name: value for name, value in record.items() if name not in FIELDS},
            origin=origin,
        )


def _ends_with_answer(messages: Any) -> bool:
    """Data sets close a conversation with the reference answer, which the model must not see."""
    match messages:
        case [_, *_, {"role": "assistant"}]:
            return True
    return False


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
