"""A request as it was given -> checked token ids, with every setting resolved."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import xxhash
from msgspec import Struct
from msgspec.structs import asdict, replace

from treadle.checkpoint import Checkpoint
from treadle.errors import RequestError
from treadle.request import PROMPT_FIELDS, Request, Sampling, with_system

DEFAULT_SAMPLING = Sampling(temperature=0.8, top_k=50, top_p=0.8, min_p=0.0, repetition_penalty=1.0)
DERIVED_SEEDS = 2**53  # every JSON reader keeps integers below this exactly


class Prepared(Struct, frozen=True):
    request: Request  # resolved: preparing it again changes nothing
    token_ids: list[int]
    occurrence: int  # how many earlier requests had the same id and content
    text: str | None  # the rendered prompt; None for a request that gave token ids


class Preparer:
    def __init__(self, checkpoint: Checkpoint, *, seed: int, cache_tokens: int | None = None):
        self._tokenizer = checkpoint.tokenizer
        self._vocabulary = min(checkpoint.tokenizer.size, checkpoint.config["vocab_size"])
        self._sampling = _overridden(DEFAULT_SAMPLING, checkpoint.sampling)
        self._seed = seed
        self._occurrences: Counter[tuple[bytes, int]] = Counter()
        self._capacity, self._limited_by = checkpoint.context_tokens, "the model's context"
        if cache_tokens is not None and cache_tokens < self._capacity:
            self._capacity, self._limited_by = cache_tokens, "the cache"

    def prepare(self, request: Request) -> Prepared:
        """Raises `RequestError` for a request that cannot run, which then counts as no occurrence."""
        request = _validated(request)
        identity = request.identity()
        if request.prompt is not None and self._tokenizer.template is None and not request.raw:
            if request.system:
                raise RequestError("the model has no chat template, so it takes no `system` message")
            request = replace(request, raw=True)
        stop = self._stops(request)
        text, token_ids = self._prompt(request)
        max_new_tokens = min(request.max_new_tokens, self._room_after(token_ids))
        self._check_ids(token_ids, "token")

        occurrence = request.occurrence
        if occurrence is None:
            occurrence = self._occurrences[identity, request.choice or 0]
            self._occurrences[identity, request.choice or 0] += 1
        resolved = replace(
            request,
            stop=stop,
            max_new_tokens=max_new_tokens,
            min_new_tokens=min(request.min_new_tokens, max_new_tokens),
            seed=self._derived_seed(identity, occurrence) if request.seed is None else request.seed,
            sampling=_overridden(self._sampling, request.sampling),
        )
        return Prepared(resolved, token_ids, occurrence, text)

    def checked_ids(self, token_ids: Sequence[int]) -> list[int]:
        """For a text that is scored, not continued, and so may fill the context."""
        ids = list(_validated(Request(token_ids=token_ids)).token_ids or ())
        if len(ids) > self._capacity:
            raise RequestError(
                f"{len(ids)} tokens do not fit in {self._limited_by} of {self._capacity} tokens"
            )
        self._check_ids(ids, "token")
        return ids

    def _prompt(self, request: Request) -> tuple[str | None, list[int]]:
        if request.token_ids is not None:
            return None, list(request.token_ids)
        if request.prompt is not None and request.raw:
            return request.prompt, self._encode_raw(request.prompt, request.add_bos)
        if self._tokenizer.template is None:
            raise RequestError("the model has no chat template, so give a `prompt` instead of `messages`")
        text = self._tokenizer.template.render(_conversation(request))
        return text, self._encode(text, add_special_tokens=False)  # the template writes its own

    def _encode_raw(self, text: str, add_bos: bool | None) -> list[int]:
        token_ids = self._encode(text, add_special_tokens=add_bos is None)
        if not add_bos:
            return token_ids
        bos = self._tokenizer.bos_id
        if bos is None:
            raise RequestError("`add_bos` is set, but the model has no BOS token")
        return token_ids if token_ids[:1] == [bos] else [bos, *token_ids]

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Tokenising takes about a second a megabyte, which the other jobs would have to wait for.
        if len(text) > self._capacity and len(text) > self._capacity * self._tokenizer.longest_token:
            raise RequestError(
                f"the prompt has {len(text):,} characters, far more than fit in "
                f"{self._limited_by} of {self._capacity} tokens"
            )
        return self._tokenizer.encode(text, add_special_tokens)

    def _room_after(self, token_ids: list[int]) -> int:
        if not token_ids:
            raise RequestError("the prompt is empty once tokenised")
        if len(token_ids) >= self._capacity:
            raise RequestError(
                f"the prompt has {len(token_ids)} tokens, which leaves no room to generate in "
                f"{self._limited_by} of {self._capacity} tokens"
            )
        return self._capacity - len(token_ids)

    def _stops(self, request: Request) -> tuple[str | int, ...]:
        stop = (request.stop,) if isinstance(request.stop, str) else tuple(request.stop)
        if "" in stop:
            raise RequestError("a `stop` string is empty")
        self._check_ids([token for token in stop if isinstance(token, int)], "`stop` token")
        # A special token has no text in an answer, so only its id can stop one.
        return tuple(
            self._tokenizer.special_ids.get(each, each) if isinstance(each, str) else each for each in stop
        )

    def _check_ids(self, ids: list[int], kind: str) -> None:
        if ids and (highest := max(ids)) >= self._vocabulary:
            raise RequestError(
                f"{kind} id {highest} is out of range: the model has {self._vocabulary} tokens"
            )

    def _derived_seed(self, identity: bytes, occurrence: int) -> int:
        return xxhash.xxh3_64_intdigest(b"%x %x %b" % (self._seed, occurrence, identity)) % DERIVED_SEEDS


def _validated(request: Request) -> Request:
    """A copy in plain types that has passed the checks of a JSONL line, and those across its fields."""
    if not isinstance(request.sampling, Sampling):
        raise RequestError(f"`sampling` must be a Sampling, not a {type(request.sampling).__name__}")
    try:
        fields = msgspec.to_builtins(request.to_fields(), builtin_types=(bytes, bytearray), enc_hook=_plain)
        plain = Request.from_fields(fields, request.origin)
        msgspec.json.encode(fields, order="sorted")  # what cannot be written to a result is refused now
    except UnicodeEncodeError as error:
        surrogate = ord(error.object[error.start])
        raise RequestError(
            f"the text is not valid Unicode: it has the lone surrogate U+{surrogate:X}"
        ) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from None

    given = [name for name in PROMPT_FIELDS if name in fields]
    if len(given) != 1:
        found = " and ".join(f"`{name}`" for name in given) or "none"
        raise RequestError(f"give exactly one of `prompt`, `messages` and `token_ids`; found {found}")
    if not fields[given[0]]:
        raise RequestError(f"`{given[0]}` is empty")
    if plain.min_new_tokens > plain.max_new_tokens:
        raise RequestError(
            f"`min_new_tokens` ({plain.min_new_tokens}) is above `max_new_tokens` ({plain.max_new_tokens})"
        )
    return replace(plain, meta=request.meta, number=request.number, occurrence=request.occurrence)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return value.tolist()
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _overridden(base: Sampling, changes: Sampling) -> Sampling:
    return replace(base, **{name: value for name, value in asdict(changes).items() if value is not None})


def _conversation(request: Request) -> list[Mapping[str, Any]]:
    if request.messages is None:
        messages = [{"role": "user", "content": request.prompt}]
    else:
        messages = [_message(message, f"`messages[{i}]`") for i, message in enumerate(request.messages)]
        if not any(message.get("content") or message.get("tool_calls") for message in messages):
            raise RequestError("every one of `messages` is empty")
    return with_system(messages, request.system)


def _message(given: Mapping[str, Any], where: str) -> dict[str, Any]:
    message = {name: value for name, value in given.items() if value is not None}
    role, content = message.get("role"), message.get("content")
    if not (role and isinstance(role, str)):
        raise RequestError(f'{where} needs a `role`, such as "user"')
    if isinstance(content, list | tuple):
        if not all(map(_is_text_part, content)):
            raise RequestError(f'{where} has a content part that is not {{"type": "text", "text": "..."}}')
        message["content"] = "".join(part["text"] for part in content)
    elif not (isinstance(content, str) or (content is None and "tool_calls" in message)):
        raise RequestError(f"{where} needs a `content`: a string or a list of text parts")
    return message


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
