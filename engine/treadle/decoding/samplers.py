"""A resolved request to its native sampler."""

from collections.abc import Collection
from functools import cached_property, lru_cache

from msgspec.structs import asdict

from treadle import _cpu
from treadle.checkpoint import Checkpoint
from treadle.decoding.text import Pieces
from treadle.request import Request

_FAILURES = {
    _cpu.NON_FINITE_LOGITS: "the model's logits are not finite",
    _cpu.NO_TOKEN_ALLOWED: (
        "no token is left to choose: `allowed_tokens`, the bans, the grammar and `min_new_tokens` "
        "together rule out every one"
    ),
}


def failure(token: int) -> str:
    """What a negative token means."""
    return _FAILURES[token]


class Samplers:
    """Makes the samplers of one model. They share their token sets, so a long queue of jobs stays small."""

    def __init__(self, checkpoint: Checkpoint):
        self._tokenizer = checkpoint.tokenizer
        self._eos_ids = checkpoint.eos_ids
        self.vocabulary = checkpoint.real_tokens
        self._set_of = lru_cache(64)(lambda tokens: _cpu.TokenSet(tokens, self.vocabulary))
        self._special_or_with = lru_cache(64)(self._find_special_or_with)

    def make(
        self,
        request: Request,
        *,
        prompt_tokens: int,
        stop_tokens: Collection[int],
        branches: int = 0,
        trace: int = 0,
    ) -> _cpu.Sampler:
        """With `trace`, an `Outcome` explains that many likeliest tokens, before and after the controls."""
        assert request.seed is not None
        sampling = request.sampling
        settings = asdict(sampling)
        if settings.pop("ban_eos"):
            settings["banned_tokens"] = [*(sampling.banned_tokens or ()), *self._eos_ids]
        if sampling.logit_bias is not None:
            settings["logit_bias"] = dict(sampling.logit_bias)
        if sampling.allowed_tokens is not None:
            settings["allowed_tokens"] = self._set_of(tuple(sampling.allowed_tokens))
        breakers = tuple(settings.pop("dry_sequence_breakers") or ())
        return _cpu.Sampler(
            **settings,
            dry_sequence_breakers=self._special_or_with(breakers) if sampling.dry_multiplier else None,
            xtc_protected=self._special_or_with(("\n",)) if sampling.xtc_probability else None,
            vocabulary=self.vocabulary,
            seed=request.seed % 2**64,
            choice=request.choice,
            logprobs=request.logprobs or request.top_logprobs > 0 or request.prompt_logprobs,
            top_logprobs=request.top_logprobs,
            guidance_scale=request.guidance_scale,
            branches=branches,
            trace=trace,
            searches=request.num_beams > 1,
            blocked=list(stop_tokens),
            blocked_before=prompt_tokens + request.min_new_tokens,
        )

    @cached_property
    def _texts(self) -> list[str]:
        pieces = Pieces(self._tokenizer)
        return [pieces.decode([token]) for token in range(self.vocabulary)]

    def _find_special_or_with(self, strings: tuple[str, ...]) -> _cpu.TokenSet:
        """Special tokens and those that contain a string, or else the last token of its encoding."""
        tokens = list(self._tokenizer.special_ids.values())
        for string in strings:
            found = [token for token, text in enumerate(self._texts) if string in text]
            tokens += found or self._tokenizer.encode(string, False)[-1:]
        return _cpu.TokenSet(tokens, self.vocabulary)
