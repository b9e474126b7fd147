"""What goes into the engine."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from treadle.errors import RequestError, explained

Count = Annotated[int, Meta(ge=0, lt=2**31)]


class Sampling(Struct, frozen=True, kw_only=True):
    """How the next token is chosen. None takes the checkpoint's value, or else Treadle's default."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None  # 0 is greedy
    top_k: Count | None = None  # 0 is off
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None


class Request(Struct, frozen=True, kw_only=True):
    """One job to run. Give exactly one of `prompt`, `messages` and `token_ids`."""

    id: str | None = None
    prompt: str | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    token_ids: Sequence[Count] | None = None
    system: str | None = None  # opens a chat that has no system message of its own
    raw: bool = False  # complete `prompt` as it is, with no chat template
    add_bos: bool | None = None  # for a raw prompt; None follows the tokenizer
    max_new_tokens: Annotated[int, Meta(ge=1, lt=2**31)] = 500
    min_new_tokens: Count = 0
    ignore_eos: bool = False
    stop: str | Sequence[str | Count] = ()  # strings, and token ids
    seed: int | None = None
    logprobs: bool = False
    sampling: Sampling = Sampling()
    meta: Mapping[str, Any] = {}  # travels to the result untouched
    origin: str | None = None  # "file:line", for error messages

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], origin: str | None = None) -> Self:
        """Checks and builds a request from a JSONL line's flat fields. Unknown ones become `meta`."""
        given = {name: value for name, value in fields.items() if value is not None}
        controls = {name: given[name] for name in REQUEST_FIELDS if name in given}
        sampling = {name: given[name] for name in SAMPLING_FIELDS if name in given}
        meta = {name: value for name, value in fields.items() if name not in FIELDS}
        try:
            request = msgspec.convert(controls, cls, strict=False)
            checked = msgspec.convert(sampling, Sampling, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(explained(error)) from None
        return msgspec.structs.replace(request, sampling=checked, meta=meta, origin=origin)

    def to_fields(self) -> dict[str, Any]:
        """The flat fields that are set, as `from_fields` reads them, without `meta`."""
        fields = {name: getattr(self, name) for name in REQUEST_FIELDS}
        fields |= msgspec.structs.asdict(self.sampling)
        return {name: value for name, value in fields.items() if value is not None}


class Unreadable(Struct, frozen=True, kw_only=True):
    """Stands in for a record that is no valid request, so that it still gets a row and a result."""

    error: str
    id: str | None = None
    meta: Mapping[str, Any] = {}
    origin: str | None = None


def job_id(request: Request | Unreadable, number: int) -> str:
    return str(number if request.id is None else request.id)


def with_system(messages: Sequence[Mapping[str, Any]], system: str | None) -> list[Mapping[str, Any]]:
    if system is None or any(message.get("role") == "system" for message in messages):
        return list(messages)
    return [{"role": "system", "content": system}, *messages]


PROMPT_FIELDS = ("prompt", "messages", "token_ids")
REQUEST_FIELDS = tuple(
    name for name in Request.__struct_fields__ if name not in {"sampling", "meta", "origin"}
)
SAMPLING_FIELDS = Sampling.__struct_fields__
FIELDS = frozenset(REQUEST_FIELDS + SAMPLING_FIELDS)
