"""A request in progress: the rows that it adds to a step, and what it makes of their samples."""

from array import array
from typing import TYPE_CHECKING

from msgspec import Struct

from treadle.backends.batch import Outcome, Span, Steering
from treadle.decoding.adapters import BoundAdapter
from treadle.decoding.answer import Answer
from treadle.decoding.grammar import Grammar
from treadle.decoding.samplers import Samplers, failure
from treadle.decoding.text import TextStream
from treadle.decoding.vocabulary import Vocabulary, set_allowed
from treadle.events import Drafted, DraftSource, Rewound
from treadle.request import Request, job_id
from treadle.scheduling.pages import PagePool, Sequence
from treadle.scheduling.queue import Group

if TYPE_CHECKING:
    from llguidance import LLMatcher

NO_TOKENS = frozenset[int]()


class Prepared(Struct, frozen=True):
    request: Request  # resolved: preparing it again changes nothing
    token_ids: list[int]
    occurrence: int  # how many earlier requests had the same id and content
    text: str | None  # the rendered prompt; None for a request that gave token ids
    negative_ids: list[int] | None = None
    healed: int | None = None  # the token that was taken off the prompt's end
    constraint: "LLMatcher | None" = None


class Job(Group):
    """It has one sequence, and under guidance a second that continues the negative prompt."""

    # A step evicts every job from the processor's caches, so what a job touches is kept close together.
    __slots__ = (
        "_forcing", "_prompts", "_sampler", "_steered", "_steering", "_vocabulary", "_weights",
        "accepted_draft_tokens", "adapter", "admitted", "answer", "answered", "cached_tokens", "choosing",
        "discarded", "draft", "draft_rates", "draft_source", "draft_steps", "draft_tokens", "healed", "id",
        "new_tokens", "notices", "occurrence", "outputs", "paused_s", "preemptions", "prefilling", "prompt",
        "prompt_tokens", "released", "request", "scores", "shown", "stop_tokens", "tells_tokens",
    )  # fmt: skip

    def __init__(
        self,
        number: int,
        prepared: Prepared,
        *,
        released: float,
        vocabulary: Vocabulary,
        samplers: Samplers,
        adapter: BoundAdapter | None,
        trace: int = 0,
    ):
        """`trace` is how many candidates to record at each token."""
        self.request = request = prepared.request
        self._prompts = [array("i", ids) for ids in (prepared.token_ids, prepared.negative_ids) if ids]
        forced = array("i", request.forced_tokens)
        sequences = [Sequence(prompt + forced, adapter.key if adapter else "") for prompt in self._prompts]
        super().__init__(number, sequences, width=request.width, priority=request.priority)
        self.id = job_id(request, number)
        self.prompt, self.prompt_tokens = self._prompts[0], len(prepared.token_ids)
        self.new_tokens = self.cached_tokens = self.preemptions = 0
        self.draft_tokens = self.accepted_draft_tokens = self.draft_steps = 0
        self.prefilling = True
        self.admitted: float | None = None
        self.paused_s = 0.0  # which its own clock leaves out
        self.discarded = 0  # by endless generation
        # Of the step that is planned:
        self.draft: list[int] = []
        self.draft_source: DraftSource = "ngram"
        self.draft_rates = 0.0, 0.0  # the seconds that an accepted token saves, and that a row costs
        self.outputs = 0
        self.choosing = False  # whether it ends in new tokens

        self.stop_tokens = NO_TOKENS if request.ignore_eos else vocabulary.eos_ids
        if own_stops := [stop for stop in request.stop if isinstance(stop, int)]:
            self.stop_tokens = self.stop_tokens.union(own_stops)
        self._sampler = samplers.make(
            request,
            prompt_tokens=self.prompt_tokens,
            stop_tokens=self.stop_tokens,
            branches=self._branches(),
            trace=trace,
        )
        self.answer = self._new_answer(prepared, vocabulary)
        self.occurrence, self.healed = prepared.occurrence, prepared.healed
        self.released, self._vocabulary = released, vocabulary
        self.adapter, self._weights = adapter, adapter and adapter.weights
        self._steering: Steering | None = None
        self._steered = bool(trace) or _is_steered(prepared)
        self._forcing = bool(forced)
        self.shown = 0  # entries of the answer's texts
        self.answered = False
        self.tells_tokens = bool(trace or request.logprobs or request.top_logprobs)
        self.notices: tuple[Drafted | Rewound, ...] = ()  # until the generator takes them
        # Of each token that was known before it was computed, as far as they are asked for.
        self.scores: list[tuple[float, Outcome | None]] = []
        if request.prompt_logprobs or self.tells_tokens:
            scored = 0 if request.prompt_logprobs else self.prompt_tokens - 1
            sequences[0].scored = scored if scored < len(sequences[0].tokens) - 1 else None

    @property
    def scoring(self) -> bool:
        return self.sequences[0].scored is not None

    def tell_tokens(self, always: bool) -> None:
        """Has the logprobs of new tokens computed and told, even if the request did not ask for them."""
        self.tells_tokens = always or self.request.logprobs or self.request.top_logprobs > 0
        self._sampler.logprobs = self.tells_tokens

    @property
    def draft_room(self) -> int:
        """Every drafted row must be one that the job would compute anyway."""
        room = self.request.max_new_tokens - len(self.answer.tokens) - 1
        if window := self.request.context_window:
            return min(room, window - len(self.sequences[0].tokens) - 1)
        return room

    def lost_pages(self) -> None:
        self.prefilling = True

    def spans(self) -> list[Span]:
        first = self.sequences[0]
        if first.scored is not None:
            return [self._scoring_span(first, first.scored)]
        self.choosing = first.stop == len(first.tokens)
        if self.choosing:
            return self._choosing_spans()
        self.outputs = 0
        return [self._span(each, 0) for each in self.sequences if each.stop > each.computed]

    def absorb(self, pool: PagePool, sampled: list[int], logprobs: list[float], row: int, now: float) -> None:
        """Takes the step's samples, of which its own start at `row`."""
        if self.choosing:
            self.prefilling = False
            self._choose(pool, sampled, logprobs, row, now - self.paused_s)
            return
        for sequence in self.sequences:
            pool.advance(sequence, sequence.stop)
        if self.outputs:
            rows = slice(row, row + self.outputs)
            self._take_scores(self.sequences[0], sampled[rows], logprobs[rows])

    def take_text(self) -> str:
        """The text that can be shown since the last call."""
        answer, start = self.answer, self.shown
        if answer.finish_reason:
            self.new_tokens, self.shown = len(answer.tokens), len(answer.texts)
        else:
            self.new_tokens = self.shown = len(answer.tokens) - answer.held
        return "".join(answer.texts[start : self.shown])

    def _branches(self) -> int:
        return 0

    def _new_answer(self, prepared: Prepared, vocabulary: Vocabulary) -> Answer:
        request, grammar = self.request, None
        skipped = 0 if prepared.healed is None else len(vocabulary.pieces[prepared.healed])
        stops = tuple(stop for stop in request.stop if isinstance(stop, str))
        stream = TextStream(vocabulary.pieces, stops, skipped)
        if prepared.constraint:
            prefix = request.forced_prefix is not None
            grammar = Grammar(prepared.constraint, vocabulary, self.stop_tokens, prefix=prefix)
        return Answer(request, self.stop_tokens, stream, grammar)

    def _span(self, sequence: Sequence, outputs: int, steering: Steering | None = None) -> Span:
        return Span(
            sequence.tokens,
            sequence.computed,
            sequence.stop,
            self.draft,
            sequence.pages,
            outputs,
            self._sampler,
            steering,
            self._weights,
        )

    def _scoring_span(self, first: Sequence, scored: int) -> Span:
        """The last row is left for a step of its own, so that no span both scores and draws."""
        for other in self.sequences[1:]:
            other.stop = other.computed
        first.stop = min(first.stop, len(first.tokens) - 1)
        self.choosing, self.outputs = False, max(first.stop - scored, 0)
        self._steering = Steering() if self._steered else None
        return self._span(first, self.outputs, self._steering)

    def _take_scores(self, first: Sequence, sampled: list[int], logprobs: list[float]) -> None:
        outcomes = self._steering.outcomes if self._steering else [None] * len(logprobs)
        self.scores += zip(logprobs, outcomes, strict=True)
        first.scored = first.stop if first.stop < len(first.tokens) - 1 else None
        if (lowest := min(sampled)) < 0:
            self.answer.end("error", failure(lowest))

    def _choosing_spans(self) -> list[Span]:
        if self._forcing and not self._force():
            self.outputs = 0
            return [self._span(sequence, 0) for sequence in self.sequences]
        if self._steered:
            self._steering = self._steer(self.answer)
        self.outputs = 1 + len(self.draft)
        spans = [self._span(self.sequences[0], self.outputs, self._steering)]
        if len(self.sequences) > 1:
            spans.append(self._span(self.sequences[1], 1))
            spans[1].sampler, self.outputs = None, 2
        return spans

    def _force(self) -> bool:
        """Commits the forced tokens, which the sequences have from the start. False if the job ends."""
        answer, forced = self.answer, self.request.forced_tokens
        unscored = 0.0, Outcome(None, [], []) if self._steered else None
        scores = self.scores[-len(forced) :] or [unscored] * len(forced)
        for token, (logprob, outcome) in zip(forced, scores, strict=True):
            if not answer.commit(token, logprob, outcome, 0):
                if not answer.finish_reason:
                    answer.end("error", "`forced_tokens` has a banned string")
                return False
        answer.settle()
        return True

    def _steer(self, answer: Answer) -> Steering:
        masks = answer.grammar.masks(self.draft) if answer.grammar else None
        if self.healed is not None and not answer.tokens:
            masks = self._vocabulary.open_masks(1 + len(self.draft))
            masks[0] = 0
            set_allowed(masks[0], self._vocabulary.extensions(self.healed), True)
        excluded = answer.excluded.get(len(answer.tokens), ())
        state = answer.outcomes[-1].state if answer.outcomes else None
        return Steering(masks, excluded, self.discarded, state, len(self._prompts) > 1)

    def _choose(
        self, pool: PagePool, sampled: list[int], logprobs: list[float], row: int, now: float
    ) -> None:
        answer, draft, accepted = self.answer, self.draft, 0
        before = len(answer.tokens)
        if self._forcing:
            self._forcing, answer.times[:] = False, [now] * before
            if answer.finish_reason:
                return
        outcomes = self._steering.outcomes if self._steering else None
        while (
            (
                going := answer.commit(
                    sampled[row], logprobs[row], outcomes[accepted] if outcomes else None, now
                )
            )
            and accepted < len(draft)
            and draft[accepted] == sampled[row]
        ):
            accepted, row = accepted + 1, row + 1
        if draft:
            self._count_draft(before, accepted, sampled[row])
        if not (going or answer.finish_reason):
            text = self._vocabulary.pieces.decode(answer.taken_back)
            self.notices += (Rewound(self.number, len(answer.tokens), text),)
            self._rebuild(pool, accepted)
        elif self._steered and going and self._discards() != self.discarded:
            self._rebuild(pool, accepted)
        else:
            kept = answer.tokens[before:]
            for sequence in self.sequences:
                sequence.tokens += kept
                pool.advance(sequence, sequence.stop + accepted)

    def _count_draft(self, place: int, accepted: int, instead: int) -> None:
        draft, self.draft = self.draft, []
        self.draft_steps += 1
        self.draft_tokens += len(draft)
        self.accepted_draft_tokens += accepted
        if (kept := min(accepted, len(self.answer.tokens) - place)) > 0:
            self.answer.drafted.append((place, kept))
        spelling, (token_s, row_s) = self._vocabulary.pieces.spelling, self.draft_rates
        pieces, saved_s = list(map(spelling, draft)), accepted * token_s - len(draft) * row_s
        chosen = spelling(instead) if instead >= 0 else ""
        self.notices = (Drafted(self.number, self.draft_source, pieces, accepted, chosen, saved_s),)

    def _discards(self) -> int:
        """How many tokens endless generation has dropped. The number of tokens alone decides it."""
        window, discard = self.request.context_window, self.request.discard
        if not (window and discard):
            return 0
        return max((self.prompt_tokens + len(self.answer.tokens) - window) // discard + 1, 0) * discard

    def _rebuild(self, pool: PagePool, accepted: int) -> None:
        """Brings the sequences in line with an answer that was rewound, or that outgrew its window."""
        keep, discarded = self.request.keep or 0, self._discards()
        self.prefilling = discarded != self.discarded
        self.discarded = discarded
        for sequence, prompt in zip(self.sequences, self._prompts, strict=True):
            sequence.tokens = prompt + self.answer.tokens
            del sequence.tokens[keep : keep + discarded]
            valid = min(sequence.stop + accepted, len(sequence.tokens) - 1)
            pool.truncate(sequence, min(valid, keep) if self.prefilling else valid)


def _is_steered(prepared: Prepared) -> bool:
    request = prepared.request
    return bool(
        prepared.constraint
        or prepared.negative_ids
        or request.token_healing
        or request.banned_strings
        or request.top_logprobs
        or request.endless
        or request.sampling.mirostat_tau
    )
