"""A call's events -> OpenAI's objects, whole or in chunks."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from treadle.events import Finished, Generated, Queued, Result
from treadle.network.server.calls import Call
from treadle.network.server.errors import ApiError
from treadle.network.server.model import Model

Json = dict[str, Any]
Scored = tuple[int, float | None, Sequence[tuple[int, float]]]  # a token, its logprob, and the likeliest

LOWEST_LOGPROB = -9999.0  # as OpenAI writes minus infinity, which JSON lacks
_REASONS = {"length": "length", "cancelled": "abort", "error": "error"}


def finish_reason(result: Result) -> str:
    return _REASONS.get(result.finish_reason, "stop")


class _Choice(Struct):
    prompt_tokens: int = 0  # 0 until the engine has accepted it
    new_tokens: int = 0
    text: str = ""  # not yet sent, like `tokens`
    tokens: list[Scored] = []
    begun: bool = False
    offset: int = 0  # of the next token in the text
    result: Result | None = None


class Reply:
    def __init__(self, call: Call, model: Model):
        self._call, self._model = call, model
        self._samples = call.samples
        self._choices = [_Choice() for _ in self._samples]
        self._unfinished = len(self._choices)
        self._changed: dict[int, _Choice] = {}
        self._frames: dict[
            int, tuple[bytes, bytes]
        ] = {}  # what surrounds the text of a choice's later chunks
        first = self._samples[0]
        self._scored = first.logprobs or first.top_logprobs > 0
        # A prompt's logprobs come with the result, and must go first.
        self._held_back = not call.stream or call.score_only or (call.echo and self._scored)
        kind = "chat.completion" + ".chunk" * call.stream if call.chat else "text_completion"
        self._head = {"id": call.id, "object": kind, "created": int(time.time()), "model": call.model}

    @property
    def complete(self) -> bool:
        return not self._unfinished

    @property
    def slow_to_write(self) -> bool:
        return self._scored and self._held_back

    def take(self, events: Iterable[tuple[int, Queued | Generated | Finished]]) -> None:
        """Raises if a job has failed."""
        for index, event in events:
            choice = self._choices[index]
            if isinstance(event, Generated):
                if not self._held_back:
                    choice.new_tokens = event.new_tokens
                    choice.text += event.text
                    choice.tokens += event.tokens
                    if event.text:
                        self._changed[index] = choice
            elif isinstance(event, Queued):
                choice.prompt_tokens = event.prompt_tokens
            else:
                self._finish(choice, event.result)
                self._changed[index] = choice

    def plain_chunk(self, events: Sequence[tuple[int, Queued | Generated | Finished]]) -> bytes | None:
        """In place of `take` and `chunks`, for what nearly every step brings: more text for one choice."""
        index, event = events[0]
        if len(events) > 1 or type(event) is not Generated or not (frame := self._frames.get(index)):
            return None
        return frame[0] + msgspec.json.encode(event.text) + frame[1] if event.text else b""

    def chunks(self) -> Iterator[Json]:
        """Load tools time the chunks, so none is sent for the role alone, or for an end that has text."""
        changed, self._changed = self._changed, {}
        for index, choice in changed.items():
            chunk = self._head | {"choices": [self._written(index, choice)]}
            if self._call.running_usage:
                chunk["usage"] = self._usage()
            yield chunk
            if not (index in self._frames or choice.result or self._scored or self._call.running_usage):
                empty = as_event(self._head | {"choices": [self._written(index, choice)]})
                before, _, after = empty.rpartition(b'""')
                self._frames[index] = before, after
        if self.complete and self._call.final_usage:
            yield self._head | {"choices": []} | self._totals()

    def whole(self) -> Json:
        choices = [self._written(index, choice) for index, choice in enumerate(self._choices)]
        return self._head | {"choices": choices} | self._totals()

    def _finish(self, choice: _Choice, result: Result) -> None:
        if result.error:
            if "`lora`" in result.error:  # the rest names the server's files
                raise ApiError(500, "the adapter cannot be loaded")
            raise ApiError(500 if choice.prompt_tokens else 400, result.error)
        self._unfinished -= 1
        choice.result = result
        if not self._call.score_only:
            choice.new_tokens = result.new_tokens
            if self._held_back:
                choice.text = result.text
                choice.tokens = _scored(result.token_ids, result.logprobs, result.top_logprobs)

    def _written(self, index: int, choice: _Choice) -> Json:
        call, result, text, tokens = self._call, choice.result, choice.text, choice.tokens
        if call.echo and not choice.begun:
            sample = self._samples[index]
            text = (sample.prompt or self._model.decode(sample.token_ids or ())) + text
            if result and self._scored:
                prompt = _scored(result.prompt_token_ids, result.prompt_logprobs, result.prompt_top_logprobs)
                tokens = prompt + tokens
        written: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if not call.chat:
            written["text"] = text
        elif choice.begun:
            written["delta"] = {"content": text}
        else:
            written["delta" if call.stream else "message"] = {"role": "assistant", "content": text}
        if self._scored:
            written["logprobs"] = self._for_chat(tokens) if call.chat else self._for_text(tokens, choice)
        if result:
            written["finish_reason"] = "length" if call.score_only else finish_reason(result)
            if call.return_result:
                written["result"] = self._without_paths(result)
        choice.text, choice.tokens, choice.begun = "", [], True
        return written

    def _for_chat(self, tokens: list[Scored]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            text, data = self._model.spelling(token)
            return {"token": text, "logprob": _finite(logprob), "bytes": list(data)}

        return {
            "content": [
                entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]}
                for token, logprob, top in tokens
            ]
        }

    def _for_text(self, tokens: list[Scored], choice: _Choice) -> Json:
        spelling = self._model.spelling
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in tokens:
            text, data = spelling(token)
            likeliest = {spelling(other)[0]: _finite(value) for other, value in (*top, (token, logprob))}
            columns["tokens"].append(text)
            columns["token_logprobs"].append(_finite(logprob))
            columns["top_logprobs"].append(None if logprob is None else likeliest)
            columns["text_offset"].append(choice.offset)
            choice.offset += sum(byte & 0xC0 != 0x80 for byte in data)  # the characters that start in it
        return columns

    def _without_paths(self, result: Result) -> Result:
        request = result.request | ({"lora": self._call.model} if "lora" in result.request else {})
        return replace(result, request=request, engine=self._model.provenance)

    def _usage(self) -> Json:
        """A prompt counts once, however many samples it has."""
        firsts = self._choices[:: len(self._choices) // len(self._call.requests)]
        prompt = sum(choice.prompt_tokens for choice in firsts)
        new = sum(choice.new_tokens for choice in self._choices)
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        if self.complete:
            cached = sum(choice.result.cached_tokens for choice in firsts if choice.result)
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage

    def _totals(self) -> Json:
        results = [choice.result for choice in self._choices if choice.result]
        totals = {"usage": self._usage()}
        if steps := sum(result.draft_steps for result in results):
            drafted = sum(result.draft_tokens for result in results)
            accepted = sum(result.accepted_draft_tokens for result in results)
            totals["metrics"] = {
                "speculative_decoding": {
                    "mean_acceptance_length": 1 + accepted / steps,
                    "draft_acceptance_rate": accepted / drafted,
                    "num_spec_steps": steps,
                    "num_accepted_draft_tokens": accepted,
                    "num_draft_tokens": drafted,
                }
            }
        return totals


def as_event(body: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


def _scored(
    tokens: list[int], logprobs: Sequence[float | None] | None, tops: list[list[tuple[int, float]]] | None
) -> list[Scored]:
    return list(zip(tokens, logprobs or repeat(None), tops or repeat(()), strict=False))


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, LOWEST_LOGPROB)
