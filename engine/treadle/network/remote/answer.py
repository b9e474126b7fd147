"""A server's stream of chunks -> events and a result. What it does not tell stays absent."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct

from treadle.events import Event, FinishReason, Generated, Prefilled, Result
from treadle.request import Request, listed
from treadle.runs.results import Amount, Record

MAX_EVENT_BYTES = 64 << 20
# All that a server may or may not tell.
TOLD = (
    "prompt_token_ids",
    "token_ids",
    "prompt_tokens",
    "cached_tokens",
    "new_tokens",
    "draft_tokens",
    "accepted_draft_tokens",
    "draft_steps",
    "preemptions",
    "queue_s",
)
_TAKEN_OVER = [
    *TOLD,
    "request",
    "adapter",
    *(name for name in Result.__struct_fields__ if "logprobs" in name),
]


class AttemptError(Exception):
    """`cause` is what the report counts it under."""

    def __init__(self, cause: str, message: str, *, retry: bool = True, wait_s: float | None = None):
        super().__init__(message)
        self.cause, self.retry, self.wait_s = cause, retry, wait_s


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None


class _Logprob(Struct):
    logprob: float | None = None


class _Logprobs(Struct):
    content: list[_Logprob] | None = None
    token_logprobs: list[float | None] | None = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | msgspec.UnsetType | None = msgspec.UNSET
    result: Record | None = None  # Treadle's own account


class _Details(Struct):
    cached_tokens: Amount | None = None


class _Usage(Struct):
    prompt_tokens: Amount | None = None
    completion_tokens: Amount | None = None
    prompt_tokens_details: _Details | None = None


class _Timings(Struct):
    """llama-server's."""

    cache_n: Amount | None = None
    prompt_n: Amount | None = None
    predicted_n: Amount | None = None
    draft_n: Amount | None = None
    draft_n_accepted: Amount | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class Answer:
    """What one attempt has received."""

    def __init__(self, job: int, request: Request):
        self.finish_reason: FinishReason | None = None
        self.times: list[float] = []  # of the chunks that had tokens
        self._job, self._request = job, request
        self._told: dict[str, Any] = {}
        self._texts: list[str] = []
        self._logprobs: list[float | None] = []
        self._partial_line = bytearray()

    def read(self, data: bytes, now: float) -> Iterator[Event]:
        self._partial_line += data
        if b"\n" not in data:
            if len(self._partial_line) > MAX_EVENT_BYTES:
                raise AttemptError("stream", f"an event is over {MAX_EVENT_BYTES:,} bytes", retry=False)
            return
        *lines, self._partial_line = self._partial_line.split(b"\n")
        for line in lines:
            name, _, value = line.partition(b":")
            if name == b"data" and bytes(value.strip()) not in (b"", b"[DONE]"):
                yield from self._chunk(value, now)

    def fields(self, released: float, now: float) -> dict[str, Any]:
        """Those of the result. Its times are the ones seen here, so they include the network's."""
        times, told = self.times or [now], self._told
        fields: dict[str, Any] = {"text": "".join(self._texts), "request": self._request.to_fields(), **told}
        if self._logprobs and None not in self._logprobs:
            fields.setdefault("logprobs", self._logprobs)
        if "queue_s" in told:
            fields["queue_s"] = min(told["queue_s"], times[0] - released)
        return fields | {
            "prefill_s": times[0] - released - fields.get("queue_s", 0.0),
            "decode_s": times[-1] - times[0],
            "itl_ms": [round((later - earlier) * 1000, 3) for earlier, later in pairwise(times)],
            "absent": [name for name in TOLD if name not in told],
        }

    def _chunk(self, data: bytearray, now: float) -> Iterator[Event]:
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError) as error:
            raise AttemptError("stream", f"the server sent a chunk that cannot be read: {error}") from None
        if chunk.error:
            raise AttemptError("stream", f"the stream ended with an error: {message_of(bytes(data))}")
        self._count(chunk)
        for choice in (chunk.choices or [])[:1]:
            delta, told = choice.delta or _Delta(), self._told
            text = choice.text or delta.content or delta.refusal or ""
            if text or delta.reasoning_content or delta.reasoning:
                if not self.times and (prompt := told.get("prompt_tokens")):
                    yield Prefilled(self._job, prompt, prompt, told.get("cached_tokens", 0), now)
                self.times.append(now)
                self._texts.append(text)
                counts = (
                    told.get(name, 0) for name in ("new_tokens", "draft_tokens", "accepted_draft_tokens")
                )
                yield Generated(self._job, text, next(counts), next(counts), next(counts), now)
            if (scores := choice.logprobs) and self._request.logprobs:
                self._logprobs += scores.token_logprobs or [each.logprob for each in scores.content or []]
            if choice.finish_reason:
                self._end(choice)

    def _count(self, chunk: _Chunk) -> None:
        counts = {}
        if timings := chunk.timings:
            counts = {"cached_tokens": timings.cache_n, "new_tokens": timings.predicted_n}
            counts |= {"draft_tokens": timings.draft_n, "accepted_draft_tokens": timings.draft_n_accepted}
            if timings.cache_n is not None and timings.prompt_n is not None:
                counts["prompt_tokens"] = timings.cache_n + timings.prompt_n
        if usage := chunk.usage:
            counts |= {"prompt_tokens": usage.prompt_tokens, "new_tokens": usage.completion_tokens}
            if usage.prompt_tokens_details:
                counts["cached_tokens"] = usage.prompt_tokens_details.cached_tokens
        self._told |= {name: count for name, count in counts.items() if count is not None}

    def _end(self, choice: _Choice) -> None:
        if choice.result:
            self._told |= {name: getattr(choice.result, name) for name in _TAKEN_OVER}
        match choice.finish_reason:
            case "stop" if choice.result:
                self.finish_reason = choice.result.finish_reason
            case "stop" if isinstance(choice.stop_reason, str):
                self.finish_reason = "stop_string"
            case "stop":
                could_be_a_string = any(isinstance(stop, str) for stop in listed(self._request.stop))
                unknown = could_be_a_string and choice.stop_reason is msgspec.UNSET
                self.finish_reason = "stop" if unknown else "stop_token"
            case "eos" | "eos_token":
                self.finish_reason = "stop_token"
            case "stop_sequence":
                self.finish_reason = "stop_string"
            case "length":
                self.finish_reason = "length"
            case other:
                raise AttemptError("ended", f"the server ended the answer with: {other}", retry=False)


def message_of(body: bytes) -> str:
    """The words of an error, in any of the usual shapes."""
    try:
        found = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        found = body.decode(errors="replace")
    for name in ("error", "detail", "message"):
        if isinstance(found, dict):
            found = found.get(name, found)
    return " ".join(str(found).split())
