"""What goes into the engine."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import msgspec
import xxhash
from msgspec import Meta, Struct

from treadle.errors import RequestError, explained
from treadle.sampling import Count
from treadle.sampling import Sampling as Sampling

MOST_SAMPLES = 1024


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
    top_logprobs: Annotated[int, Meta(ge=0, le=1000)] = 0
    prompt_logprobs: bool = False
    n: Annotated[int, Meta(ge=1, le=MOST_SAMPLES)] = 1
    choice: Count | None = None  # which of the `n`; None is all of them
    negative_prompt: str | None = None
    guidance_scale: Annotated[float, Meta(ge=-100, le=100)] | None = None
    num_beams: Annotated[int, Meta(ge=1, le=64)] = 1  # over whole sequences
    beams: Annotated[int, Meta(ge=1, le=64)] = 1  # looking ahead
    sampling: Sampling = Sampling()
    meta: Mapping[str, Any] = {}  # travels to the result untouched
    origin: str | None = None  # "file:line", for error messages
    # A run that skips or reorders its jobs gives these, so that ids and derived seeds stay as they were.
    number: int | None = None  # stands in for the job's number as its default id
    occurrence: int | None = None  # how many earlier requests had the same `identity`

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

    def samples(self) -> list[Self]:
        """One request for each job that this one makes."""
        if self.choice is not None or type(self.n) is not int or not 1 < self.n <= MOST_SAMPLES:
            return [self]
        return [msgspec.structs.replace(self, choice=choice) for choice in range(self.n)]

    def identity(self) -> bytes:
        """A hash of the id and content. It has no settings, so asking for logprobs changes no token."""
        content = self.prompt, self.messages, self.token_ids, self.system
        return xxhash.xxh3_128_digest(msgspec.json.encode((self.id or "", content), order="sorted"))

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
    number: int | None = None

    def samples(self) -> list[Self]:
        return [self]


def job_id(request: Request | Unreadable, number: int) -> str:
    return str(request.number or number if request.id is None else request.id)


def with_system(messages: Sequence[Mapping[str, Any]], system: str | None) -> list[Mapping[str, Any]]:
    if system is None or any(message.get("role") == "system" for message in messages):
        return list(messages)
    return [{"role": "system", "content": system}, *messages]


PROMPT_FIELDS = ("prompt", "messages", "token_ids")
REQUEST_FIELDS = tuple(
    name
    for name in Request.__struct_fields__
    if name not in {"sampling", "meta", "origin", "number", "occurrence"}
)
SAMPLING_FIELDS = Sampling.__struct_fields__
FIELDS = frozenset(REQUEST_FIELDS + SAMPLING_FIELDS)
