"""The body of an OpenAI call -> Treadle's fields, for the server and for Batch files alike."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from treadle.errors import RequestError
from treadle.request import listed
from treadle.runs.records import converted

# Other servers' names for Treadle's fields. Of two for one field, the later wins.
_ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "repeat_penalty": "repetition_penalty",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
}
# Passing over these would give another answer than the one that was asked for.
_UNSUPPORTED = ("tools", "functions", "suffix", "audio", "continue_final_message", "structured_outputs")


class _NamedSchema(Struct):
    schema: dict[str, Any] = {}


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _Foreign(Struct):
    """The fields that a `Request` has in another form."""

    logprobs: bool | Annotated[int, Meta(ge=0)] | None = None
    response_format: _ResponseFormat | None = None
    stop_token_ids: list[int] = []
    best_of: int | None = None


def translated(body: Mapping[str, Any]) -> dict[str, Any]:
    """Nulls are left out, and unknown fields stay as they are."""
    given = {name: value for name, value in body.items() if value is not None}
    foreign = converted(given, _Foreign)
    for name in _UNSUPPORTED:
        if given.get(name) and not (name == "tools" and given.get("tool_choice") == "none"):
            raise RequestError(f"`{name}` is not supported")
    if foreign.best_of not in (None, given.get("n", 1)):
        raise RequestError("`best_of` is not supported; `num_beams` searches for the likeliest answers")
    fields = {name: value for name, value in given.items() if name not in _Foreign.__struct_fields__}
    for alias, name in _ALIASES.items():
        if alias in fields:
            fields[name] = fields.pop(alias)
    if fields.get("top_k") == -1:
        fields["top_k"] = 0
    if foreign.stop_token_ids and isinstance(stop := fields.get("stop", []), str | list):
        fields["stop"] = [*listed(stop), *foreign.stop_token_ids]
    match foreign.logprobs:
        case bool(wanted):
            fields["logprobs"] = wanted
        case int(count):  # as /v1/completions spells it
            fields |= {"logprobs": True, "top_logprobs": count}
    match foreign.response_format:
        case _ResponseFormat(type="json_object"):
            fields["json_schema"] = {"type": "object"}
        case _ResponseFormat(type="json_schema", json_schema=named):
            if named is None:
                raise RequestError("`response_format` of type json_schema needs a `json_schema`")
            fields["json_schema"] = named.schema
    return fields
