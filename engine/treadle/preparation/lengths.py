"""Fits a job to the context and the cache, so that it could always finish alone."""

from typing import Any

from treadle.backends.batch import PAGE_TOKENS
from treadle.errors import RequestError
from treadle.request import Request


class Limits:
    def __init__(self, context_tokens: int, cache_tokens: int | None):
        self._cache_tokens, self._pages = cache_tokens, -(-(cache_tokens or 0) // PAGE_TOKENS)
        self.capacity, self._limited_by = context_tokens, "the model's context"
        if cache_tokens is not None and cache_tokens < context_tokens:
            self.capacity, self._limited_by = cache_tokens, "the cache"

    def __str__(self) -> str:
        return f"{self._limited_by} of {self.capacity} tokens"

    def fit(
        self, request: Request, token_ids: list[int], negative_ids: list[int], *, has_bos: bool
    ) -> dict[str, Any]:
        """Cuts the prompts if the request asks for that, and returns the fields that lengths resolve."""
        window = request.context_window or self.capacity
        if window > self.capacity:
            raise RequestError(f"`context_window` ({window}) does not fit in {self}")
        fields: dict[str, Any] = {}
        keep = int(request.endless or has_bos) if request.keep is None else request.keep
        if most := request.truncate_prompt_tokens:
            if most < 0:
                most = window - 1 if request.endless else self._longest_prompt(request, window)
            if keep >= most:
                raise RequestError(f"`keep` ({keep}) leaves no room in a prompt of {most} tokens")
            for ids in (token_ids, negative_ids):
                del ids[keep : max(keep, len(ids) - most + keep)]
            fields |= {"truncate_prompt_tokens": most, "keep": keep}
        if (longest := max(len(token_ids), len(negative_ids))) >= window:
            which = "negative prompt" if longest > len(token_ids) else "prompt"
            space = f"`context_window` ({window})" if request.context_window else self
            raise RequestError(
                f"the {which} has {longest} tokens, which leaves no room to generate in {space}"
            )
        if request.endless:
            discard = request.discard or max((window - keep) // 2, 1)
            if keep + discard >= window:
                raise RequestError(
                    f"`keep` ({keep}) and `discard` ({discard}) fill the window of {window} tokens"
                )
            _check_forced(request, min(request.max_new_tokens, window - longest - 1))
            return fields | {"context_window": window, "keep": keep, "discard": discard}
        room = min(request.max_new_tokens, window - longest)
        if request.width > 1 and self._pages:
            room = min(room, _room_in(self._pages, request, len(token_ids), len(negative_ids)))
            if room < 1:
                raise RequestError(
                    f"{request.width} sequences from a prompt of {len(token_ids)} tokens do not fit in "
                    f"the cache of {self._cache_tokens} tokens"
                )
        _check_forced(request, room)
        return fields | {"max_new_tokens": room, "min_new_tokens": min(request.min_new_tokens, room)}

    def _longest_prompt(self, request: Request, window: int) -> int:
        """An answer that asks for everything gets half."""
        most = max(window - request.max_new_tokens, window // 2)
        while request.width > 1 and self._pages and most > PAGE_TOKENS:
            if _room_in(self._pages, request, most, most) >= min(request.max_new_tokens, most):
                break
            most -= PAGE_TOKENS
        return most


def _check_forced(request: Request, room: int) -> None:
    if (count := len(request.forced_tokens)) > room:
        raise RequestError(f"there are {count} `forced_tokens`, and room for {room} new tokens")


def _room_in(pages: int, request: Request, prompt: int, negative: int) -> int:
    """The most new tokens for which a job with several sequences has pages, however they diverge."""
    if request.beams > 1:
        apart = (request.beam_length or 1) // PAGE_TOKENS + 2
        return (pages - (request.beams - 1) * apart) * PAGE_TOKENS - prompt
    if request.num_beams > 1:
        return (pages - prompt // PAGE_TOKENS) // request.num_beams * PAGE_TOKENS - prompt % PAGE_TOKENS
    whole = prompt // PAGE_TOKENS + negative // PAGE_TOKENS
    return (pages - whole) // 2 * PAGE_TOKENS - max(prompt % PAGE_TOKENS, negative % PAGE_TOKENS)
