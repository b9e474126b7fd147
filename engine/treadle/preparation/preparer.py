"""Resolves a request against one model."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict, replace

from treadle.backlog import Occurrences
from treadle.checkpoint import Checkpoint
from treadle.decoding.grammar import Compiler
from treadle.decoding.job import Prepared
from treadle.decoding.vocabulary import Vocabulary
from treadle.errors import RequestError
from treadle.preparation.lengths import Limits
from treadle.preparation.prompts import Prompts
from treadle.preparation.validation import validated
from treadle.request import Request, derived_seed, is_chat, listed
from treadle.sampling import DEFAULT_SAMPLING, Sampling, check_sampling

DEFAULT_GUIDANCE_SCALE = 1.5
DEFAULT_BEAM_LENGTH = 4
NO_DRAW = Sampling(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0)  # beside `num_beams`


class Preparer:
    def __init__(self, checkpoint: Checkpoint, *, seed: int, cache_tokens: int | None = None):
        self.vocabulary = Vocabulary(checkpoint)
        self._tokenizer = checkpoint.tokenizer
        self._limits = Limits(checkpoint.context_tokens, cache_tokens)
        self._prompts = Prompts(checkpoint.tokenizer, self._limits)
        self._compiler = Compiler(self.vocabulary)
        self._defaults = _overridden(DEFAULT_SAMPLING, checkpoint.sampling)
        self._seed = seed
        self._occurrences = Occurrences()

    def prepare(self, request: Request) -> Prepared:
        """Raises `RequestError` for a request that cannot run, which then counts as no occurrence."""
        request = validated(request)
        if request.prompt is not None and self._tokenizer.template is None and not request.raw:
            if request.system:
                raise RequestError("the model has no chat template, so it takes no `system` message")
            request = replace(request, raw=True)
        request = replace(request, **self._controls(request))
        text, token_ids = self._prompts.render(request)
        if not token_ids:
            raise RequestError("the prompt is empty once tokenised")
        self._check_ids(token_ids, "token")
        self._check_ids(request.forced_tokens, "`forced_tokens`")
        healed = None
        if request.token_healing and len(token_ids) > 1 and self.vocabulary.can_heal(token_ids[-1]):
            healed = token_ids.pop()
            extensions = self.vocabulary.extensions(healed)
            if request.forced_tokens and request.forced_tokens[0] not in extensions:
                raise RequestError(
                    "with `token_healing`, `forced_tokens` must complete the prompt's last token"
                )
        negative_ids = self._negative(request, token_ids, healed)
        has_bos = token_ids[0] == self._tokenizer.bos_id
        fields = self._limits.fit(request, token_ids, negative_ids or [], has_bos=has_bos)
        constraint = self._compiler.compile(request)

        identity, occurrence = request.identity(), request.occurrence
        if occurrence is None:
            occurrence = self._occurrences.count(identity, request.choice)
        seed = derived_seed(self._seed, identity, occurrence) if request.seed is None else request.seed
        resolved = replace(request, seed=seed, **fields)
        return Prepared(resolved, token_ids, occurrence, text, negative_ids, healed, constraint)

    def checked_ids(self, token_ids: Sequence[int]) -> list[int]:
        """For a text that is scored, not continued, and so may fill the context."""
        ids = list(validated(Request(token_ids=token_ids)).token_ids or ())
        if len(ids) > self._limits.capacity:
            raise RequestError(f"{len(ids)} tokens do not fit in {self._limits}")
        self._check_ids(ids, "token")
        return ids

    def _controls(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {"stop": self._stops(request), "sampling": self._sampling(request)}
        if is_chat(request) and (template := self._tokenizer.template):
            fields["chat_template_kwargs"] = template.pinned(request.chat_template_kwargs) or None
        if request.negative_prompt is not None and request.guidance_scale is None:
            fields["guidance_scale"] = DEFAULT_GUIDANCE_SCALE
        if request.beams > 1 and request.beam_length is None:
            fields["beam_length"] = DEFAULT_BEAM_LENGTH
        return fields

    def _sampling(self, request: Request) -> Sampling:
        defaults = self._defaults
        if request.num_beams > 1:
            defaults = _overridden(defaults, NO_DRAW)
            for name, neutral in asdict(NO_DRAW).items():
                if neutral is not None and getattr(request.sampling, name) not in {None, neutral}:
                    raise RequestError(
                        f"`{name}` cannot be used with `num_beams`, which draws nothing; `beams` does"
                    )
        resolved = _overridden(defaults, request.sampling)
        try:
            check_sampling(request.sampling, resolved, self.vocabulary.size, defaults)
        except ValueError as error:
            raise RequestError(str(error)) from None
        return resolved

    def _negative(self, request: Request, token_ids: list[int], healed: int | None) -> list[int] | None:
        if request.guidance_scale is None:
            return None
        negative_ids = self._prompts.negative(request, token_ids)
        self._check_ids(negative_ids, "`negative_prompt` token")
        return negative_ids[:-1] if len(negative_ids) > 1 and negative_ids[-1] == healed else negative_ids

    def _stops(self, request: Request) -> tuple[str | int, ...]:
        # A special token has no text in an answer, so only its id can stop one.
        stop = tuple(
            self._tokenizer.special_ids.get(each, each) if isinstance(each, str) else each
            for each in listed(request.stop)
        )
        self._check_ids([token for token in stop if isinstance(token, int)], "`stop` token")
        return stop

    def _check_ids(self, ids: Sequence[int], kind: str) -> None:
        if ids and (highest := max(ids)) >= self.vocabulary.size:
            raise RequestError(
                f"{kind} id {highest} is out of range: the model has {self.vocabulary.size} tokens"
            )


def _overridden(base: Sampling, changes: Sampling) -> Sampling:
    return replace(base, **{name: value for name, value in asdict(changes).items() if value is not None})
