"""What goes into the engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Self, TypeVar

import msgspec
import xxhash
from msgspec import Meta, Struct

from treadle.errors import RequestError, explained
from treadle.sampling import Count
from treadle.sampling import Sampling as Sampling

MOST_SAMPLES = 1024
DERIVED_SEEDS = 2**53  # every JSON reader keeps integers below this exactly
Item = TypeVar("Item")
Ban = Annotated[str, Meta(max_length=1000)]


class Request(Struct, frozen=True, kw_only=True):
    """One job to run. Give exactly one of `prompt`, `messages` and `token_ids`."""

    id: str | None = None
    prompt: str | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    token_ids: Sequence[Count] | None = None
    system: str | None = None  # opens a chat that has no system message of its own
    chat_template_kwargs: Mapping[str, Any] | None = None  # variables for the template
    raw: bool = False  # complete `prompt` as it is, with no chat template
    add_bos: bool | None = None  # for a raw prompt; None follows the tokenizer
    max_new_tokens: Annotated[int, Meta(ge=1, lt=2**31)] = 500
    min_new_tokens: Count = 0
    ignore_eos: bool = False
    stop: str | Sequence[str | Count] = ()  # strings, and token ids
    stop_when: Callable[[str, list[int]], object] | None = None  # gets the text and the tokens so far
    loop_window: Annotated[int, Meta(ge=0, le=65536)] = 0  # end when this many tokens are a loop; 0 is off
    seed: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=1000)] = 0
    prompt_logprobs: bool = False
    n: Annotated[int, Meta(ge=1, le=MOST_SAMPLES)] = 1
    choice: Count | None = None  # which of the `n`; None is all of them
    priority: Annotated[int, Meta(gt=-(2**31), lt=2**31)] = 0  # higher goes first
    # At most one constraint.
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None  # in Lark
    forced_prefix: str | Sequence[str] | None = None
    forced_tokens: Sequence[Count] = ()  # the answer's first tokens
    token_healing: bool = False
    banned_strings: Ban | Sequence[Ban] = ()
    negative_prompt: str | None = None
    guidance_scale: Annotated[float, Meta(ge=-100, le=100)] | None = None
    num_beams: Annotated[int, Meta(ge=1, le=64)] = 1  # over whole sequences
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0
    early_stopping: bool = False
    beams: Annotated[int, Meta(ge=1, le=64)] = 1  # looking `beam_length` tokens ahead
    beam_length: Annotated[int, Meta(ge=1, le=1024)] | None = None
    lora: str | None = None  # a PEFT folder
    lora_scale: Annotated[float, Meta(ge=-100, le=100)] = 1.0
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None  # -1 is as many as fit
    endless: bool = False  # when `context_window` is full, drop `discard` tokens after the first `keep`
    context_window: Annotated[int, Meta(ge=2, lt=2**31)] | None = None
    keep: Count | None = None
    discard: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    sampling: Sampling = Sampling()
    meta: Mapping[str, Any] = {}  # travels to the result untouched
    origin: str | None = None  # "file:line", for error messages
    # A run that skips or reorders its jobs gives these, so that ids and derived seeds stay as they were.
    number: int | None = None  # stands in for the job's number as its default id
    occurrence: int | None = None  # how many earlier requests had the same `identity`

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], origin: str | None = None) -> Self:
        """Checks and builds a request from a JSONL line's flat fields. Unknown ones become `meta`."""
        controls: dict[str, Any] = {}
        sampling: dict[str, Any] = {}
        meta = {}
        for name, value in fields.items():
            if name not in FIELDS:
                meta[name] = value
            elif value is not None:
                (controls if name in _DEFAULTS else sampling)[name] = value
        try:
            request = msgspec.convert(controls, cls, strict=False)
            checked = msgspec.convert(sampling, Sampling, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(explained(error)) from None
        return msgspec.structs.replace(request, sampling=checked, meta=meta, origin=origin)

    @property
    def width(self) -> int:
        """The most sequences that its job has at once."""
        return max(self.num_beams, self.beams, 1 + (self.guidance_scale is not None))

    def samples(self) -> list[Self]:
        """One request for each job that this one makes."""
        if self.choice is not None or not hasattr(self.n, "__index__") or not 1 < self.n <= MOST_SAMPLES:
            return [self]
        return [msgspec.structs.replace(self, choice=choice) for choice in range(self.n)]

    def identity(self) -> bytes:
        """A hash of the id and content. It has no settings, so asking for logprobs changes no token."""
        content = self.prompt, self.messages, self.token_ids, self.system
        return xxhash.xxh3_128_digest(msgspec.json.encode((self.id or "", content), order="sorted"))

    def to_fields(self) -> dict[str, Any]:
        """The flat fields that are set, as `from_fields` reads them, without `meta`."""
        fields = msgspec.structs.asdict(self) | msgspec.structs.asdict(self.sampling)
        return {name: value for name, value in fields.items() if value is not None and name in FIELDS}

    def given_fields(self) -> dict[str, Any]:
        """Those of them that are not at their defaults."""
        return {name: value for name, value in self.to_fields().items() if not _is_default(name, value)}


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


def derived_seed(seed: int, identity: bytes, occurrence: int) -> int:
    return xxhash.xxh3_64_intdigest(b"%x %x %b" % (seed, occurrence, identity)) % DERIVED_SEEDS


def listed(value: str | Sequence[Item]) -> Sequence[str | Item]:
    """Where a list is expected, one string will do."""
    return (value,) if isinstance(value, str) else value


def is_chat(request: Request) -> bool:
    """Otherwise it is raw text or tokens, which no template wraps."""
    return request.token_ids is None and not (request.raw and request.prompt is not None)


def with_system(messages: Sequence[Mapping[str, Any]], system: str | None) -> list[Mapping[str, Any]]:
    if system is None or any(message.get("role") == "system" for message in messages):
        return list(messages)
    return [{"role": "system", "content": system}, *messages]


PROMPT_FIELDS = ("prompt", "messages", "token_ids")
REQUEST_FIELDS = tuple(
    name
    for name in Request.__struct_fields__
    if name not in {"sampling", "stop_when", "meta", "origin", "number", "occurrence"}
)
SAMPLING_FIELDS = Sampling.__struct_fields__
FIELDS = frozenset(REQUEST_FIELDS + SAMPLING_FIELDS)
_DEFAULTS = {name: getattr(Request(), name) for name in REQUEST_FIELDS}


def _is_default(name: str, value: object) -> bool:
    default = _DEFAULTS.get(name)
    if isinstance(default, tuple):
        return isinstance(value, list | tuple) and not value
    return value is default or (isinstance(value, int | float) and value == default)
