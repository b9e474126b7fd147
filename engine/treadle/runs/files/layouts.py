"""Finds the prompt in a record, in Treadle's own layout or a data set's."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from treadle.errors import RequestError
from treadle.request import FIELDS, PROMPT_FIELDS, Request, Unreadable
from treadle.runs.openai_fields import translated
from treadle.runs.schedule import Entry

Fields = dict[str, Any]

MAX_TURNS = 100
OWN_LAYOUT = "Treadle's fields"
ID_COLUMNS = ("id", "custom_id", "question_id", "task_id", "key")
# Of each group a record may have one, and a group counts only if it has none of those before.
_PLAIN_COLUMNS = (("question", "problem", "query", "prompts", "questions"), ("input", "text"))
_CHAT_COLUMNS = ("conversations", "conversation")
PROMPT_COLUMNS = frozenset(
    {*PROMPT_FIELDS, *_CHAT_COLUMNS, "turns", "instruction", *_PLAIN_COLUMNS[0], *_PLAIN_COLUMNS[1]}
)
_ONE_PROMPT = PROMPT_COLUMNS - {"turns", *_CHAT_COLUMNS}  # a list of texts in these is no conversation
_KNOWN = FIELDS | PROMPT_COLUMNS | {*ID_COLUMNS, "body", "url", "context"}
_ROLES = {
    "system": ("system",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"),
    "tool": ("tool", "observation", "function_response"),
}
_SPEAKERS = {speaker: role for role, speakers in _ROLES.items() for speaker in speakers}


@lru_cache(maxsize=1024)
def column_name(written: str) -> str:
    """`Max new tokens` is `max_new_tokens`."""
    return re.sub(r"[\s-]+", "_", written.strip().lower())


def read_record(
    value: Any, defaults: Mapping[str, Any], origin: str, field: str | None = None
) -> tuple[Entry, str | None]:
    """Returns the name of the layout too. A record's own fields win over `defaults`; a null is not given."""
    if isinstance(value, str):
        value = {field or "prompt": value}
    elif isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        value = {field or "messages": value}
    elif not isinstance(value, dict):
        return Entry(
            Unreadable(error='expected a JSON object, such as {"prompt": "Hi"}', origin=origin)
        ), None
    wanted = field and column_name(field)
    rest = {_spelt(name, value, wanted): each for name, each in value.items()}
    id_column = next((name for name in ID_COLUMNS if name != wanted and rest.get(name) is not None), None)
    name = _as_id(rest.pop(id_column)) if id_column else None
    try:
        layout, fields = _take_prompt(rest, wanted)
        later_turns = fields.pop("later_turns", ())
        given = {name: each for name, each in fields.items() if each is not None}
        request = Request.from_fields({**defaults, **given, "id": name}, origin)
    except RequestError as error:
        meta = {name: each for name, each in rest.items() if name not in FIELDS}
        known_id = name if isinstance(name, str) else None
        return Entry(Unreadable(error=str(error), id=known_id, meta=meta, origin=origin)), None
    if rest:
        request = replace(request, meta=rest)
    return Entry(request, later_turns), layout


def _spelt(name: str, record: Fields, wanted: str | None) -> str:
    known = column_name(name)
    return known if (known in _KNOWN or known == wanted) and known not in record else name


def _as_id(value: Any) -> Any:
    if type(value) is float and value.is_integer():
        value = int(value)
    return str(value) if type(value) in {int, float} else value


def _take_prompt(rest: Fields, field: str | None) -> tuple[str, Fields]:
    """Moves what makes the request out of `rest`, which leaves its `meta`."""
    if field:
        if field not in rest:
            raise RequestError(f"there is no `{field}`; the record has {_listed(rest)}")
        return f"the field `{field}`", _take_column(rest, field)
    if isinstance(rest.get("body"), dict):
        return "OpenAI Batch", _take_batch_line(rest)
    if "prompt" in rest and "entry_point" in rest:
        return "HumanEval (best with --raw)", _take_column(rest, "prompt")
    if "prompt" in rest and "instruction_id_list" in rest:
        return "IFEval", _take_column(rest, "prompt")
    if present := [name for name in PROMPT_FIELDS if name in rest]:
        given = [name for name in present if rest[name] is not None] or present[:1]
        prompt = _take_column(rest, _only(given))
        for name in present:
            rest.pop(name, None)
        return OWN_LAYOUT, prompt | _take_controls(rest)
    if chats := [name for name in _CHAT_COLUMNS if name in rest]:
        return "ShareGPT", _take_column(rest, _only(chats)) | {"system": rest.pop("system", None) or None}
    if "turns" in rest:
        return "MT-Bench", _take_column(rest, "turns")
    if "instruction" in rest:
        return "Alpaca", _take_instruction(rest)
    for group in _PLAIN_COLUMNS:
        if found := [name for name in group if name in rest]:
            return f"the field `{found[0]}`", _take_column(rest, _only(found))
    raise RequestError(f"no prompt was found; the record has {_listed(rest)}. Name its field with --field")


def _only(names: Sequence[str]) -> str:
    if len(names) > 1:
        raise RequestError(f"both `{names[0]}` and `{names[1]}` could be the prompt. Choose with --field")
    return names[0]


def _listed(record: Fields) -> str:
    return ", ".join(list(record)[:20]) or "no fields"


def _take_controls(rest: Fields) -> Fields:
    return {name: rest.pop(name) for name in rest.keys() & FIELDS if name not in PROMPT_FIELDS}


def _take_column(rest: Fields, name: str) -> Fields:
    value = rest.pop(name)
    if value is None or value in ("", []):
        raise RequestError(f"`{name}` is empty")
    if not isinstance(value, list):
        if name in PROMPT_FIELDS or isinstance(value, str):
            return {name if name in PROMPT_FIELDS else "prompt": value}
    elif name == "token_ids" or all(type(each) is int for each in value):
        return {"token_ids": value}
    elif all(isinstance(each, dict) for each in value):
        return {"messages": _chat(value)}
    elif all(isinstance(each, str) for each in value) and name not in _ONE_PROMPT:
        if len(value) > MAX_TURNS:
            raise RequestError(f"`{name}` has more than {MAX_TURNS} turns")
        if len(value) > 1:
            rest["turn"] = 1
        return {"prompt": value[0], "later_turns": tuple(value[1:])}
    raise RequestError(f"`{name}` must be text or a list of messages")


def _chat(turns: list[Fields]) -> list[Fields]:
    messages = []
    for turn in turns:
        if "from" in turn and "role" not in turn:
            if (speaker := str(turn["from"]).strip().lower()) not in _SPEAKERS:
                raise RequestError(f"a turn is `from` {turn['from']!r}; expected human, gpt or system")
            turn = {"role": _SPEAKERS[speaker], "content": turn.get("value")}
        elif isinstance(role := turn.get("role"), str):
            turn = turn | {"role": _SPEAKERS.get(role.strip().lower(), role)}
        messages.append(turn)
    # Data sets close a conversation with the reference answer, which the model must not see.
    while len(messages) > 1 and messages[-1].get("role") == "assistant":
        messages.pop()
    return messages


def _take_instruction(rest: Fields) -> Fields:
    fields = _take_column(rest, "instruction")
    for name in ("input", "context"):
        if (extra := rest.pop(name, None)) not in (None, "") and "prompt" in fields:
            fields["prompt"] += f"\n\n{extra}"
    return fields | {"system": rest.pop("system", None) or None}


def _take_batch_line(rest: Fields) -> Fields:
    body, url = rest.pop("body"), str(rest.pop("url", None) or "/v1/chat/completions")
    rest.pop("method", None)
    if not url.endswith("/completions"):
        raise RequestError(f"`url` is {url}; only /v1/chat/completions and /v1/completions can be run")
    rest |= translated(body)
    if not (given := [name for name in ("messages", "prompt") if name in rest]):
        raise RequestError("`body` has neither `messages` nor `prompt`")
    prompt = _take_column(rest, _only(given))
    return prompt | ({"raw": True} if "prompt" in prompt else {}) | _take_controls(rest)
