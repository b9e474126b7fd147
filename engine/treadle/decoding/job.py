"""A request in progress. Every token, sampled or drafted, passes singly through `Job.commit`."""

from itertools import pairwise

from treadle import _cpu
from treadle.decoding.drafts import Guesser
from treadle.decoding.text import Pieces, TextStream
from treadle.events import FinishReason, Provenance, Result
from treadle.request import Request, job_id
from treadle.scheduling.pages import Sequence

SAMPLER_FAILURES = {
    _cpu.NON_FINITE_LOGITS: "the model's logits are not finite",
    _cpu.NO_TOKEN_ALLOWED: "every token is a stop token, so `min_new_tokens` leaves none to choose",
}


class Job:
    def __init__(
        self,
        sequence: Sequence,
        request: Request,
        *,
        occurrence: int,
        released: float,
        pieces: Pieces,
        eos_ids: frozenset[int],
        vocabulary: int,
    ):
        """`request` is resolved, and `sequence` holds its prompt."""
        self.sequence = sequence
        self.request = request
        self.id = job_id(request, sequence.job)
        self.prompt_tokens = len(sequence.tokens)
        self.new_tokens = self.cached_tokens = self.preemptions = 0
        self.draft_tokens = self.accepted_draft_tokens = self.draft_steps = 0
        self.draft: list[int] = []  # for the step that is planned
        self.guesser = Guesser(sequence.tokens)
        self.prefilling = True
        self.admitted: float | None = None
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self._occurrence = occurrence
        self._released = released
        self._stop_tokens = frozenset(stop for stop in request.stop if isinstance(stop, int))
        if not request.ignore_eos:
            self._stop_tokens |= eos_ids
        self.sampler = self._make_sampler(vocabulary)
        self._stream = TextStream(pieces, [stop for stop in request.stop if isinstance(stop, str)])
        self._text: list[str] = []
        self._logprobs: list[float] = []
        self._times: list[float] = []  # of each token

    def commit(self, token: int, logprob: float, now: float) -> str:
        """Keeps the token or ends the job, or both. Returns the text that can now be shown."""
        if token < 0:
            return self.end("error", SAMPLER_FAILURES[token])
        if token in self._stop_tokens:
            return self.end("stop_token")
        self.sequence.tokens.append(token)
        self._logprobs.append(logprob)
        self._times.append(now)
        self.new_tokens = count = self.new_tokens + 1
        request = self.request
        text = self._stream.push(token, count >= request.min_new_tokens)
        self._text.append(text)
        if self._stream.stopped:
            return text + self.end("stop_string")
        return text + self.end("length") if count == request.max_new_tokens else text

    def end(self, reason: FinishReason, error: str | None = None) -> str:
        """Returns the text that was held back."""
        self.finish_reason, self.error = reason, error
        self._text.append(self._stream.flush())
        return self._text[-1]

    def result(self, engine: Provenance, now: float, unix_offset: float) -> Result:
        assert self.finish_reason is not None
        request, tokens, times = self.request, self.sequence.tokens, self._times or [now]
        admitted = now if self.admitted is None else self.admitted
        return Result(
            id=self.id,
            occurrence=self._occurrence,
            choice=request.choice or 0,
            text="".join(self._text),
            prompt_token_ids=tokens[: self.prompt_tokens].tolist(),
            token_ids=tokens[self.prompt_tokens :].tolist(),
            finish_reason=self.finish_reason,
            error=self.error and located(self.error, request.origin),
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            new_tokens=self.new_tokens,
            draft_tokens=self.draft_tokens,
            accepted_draft_tokens=self.accepted_draft_tokens,
            draft_steps=self.draft_steps,
            preemptions=self.preemptions,
            released_at=self._released + unix_offset,
            queue_s=admitted - self._released,
            prefill_s=times[0] - admitted,
            decode_s=times[-1] - times[0],
            itl_ms=[round((later - earlier) * 1000, 3) for earlier, later in pairwise(times)],
            logprobs=self._logprobs if request.logprobs else None,
            meta=request.meta,
            request=request.to_fields(),
            engine=engine,
        )

    def _make_sampler(self, vocabulary: int) -> _cpu.Sampler:
        request = self.request
        assert request.seed is not None
        return _cpu.Sampler(
            **{
                name: getattr(request.sampling, name)
                for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
            },
            vocabulary=vocabulary,
            seed=request.seed % 2**64,
            logprobs=request.logprobs,
            blocked=list(self._stop_tokens),
            blocked_before=self.prompt_tokens + request.min_new_tokens,
        )


def located(message: str, origin: str | None) -> str:
    return f"{origin}: {message}" if origin else message
