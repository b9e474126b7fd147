"""What a job tells: its progress after a step, and its result."""

from itertools import pairwise

from treadle.decoding.job import Job
from treadle.events import Generated, Provenance, Result, TopLogprobs


def progress(job: Job, now: float) -> Generated:
    start, first, job.answered = job.shown, not job.answered, True
    text = job.take_text()
    answer = job.answer
    held = answer.unfinished_text()
    if job.shown < len(answer.texts):
        held = "".join(answer.texts[job.shown :]) + held
    tokens = _tokens(job, start) if job.tells_tokens else ()
    return Generated(
        job.number,
        text,
        job.new_tokens,
        job.draft_tokens,
        job.accepted_draft_tokens,
        now,
        first,
        held,
        tokens,
    )


def _tokens(job: Job, start: int) -> tuple[tuple[int, float, TopLogprobs], ...]:
    answer = job.answer
    return tuple(
        (answer.tokens[place], answer.logprobs[place], answer.outcomes[place].top if answer.outcomes else [])
        for place in range(start, min(job.shown, len(answer.tokens)))
    )


def result(job: Job, engine: Provenance, now: float, unix_offset: float) -> Result:
    request, answer = job.request, job.answer
    assert answer.finish_reason is not None
    now -= job.paused_s
    times = answer.times or [now]
    admitted = now if job.admitted is None else job.admitted
    scores = job.scores[: job.prompt_tokens - 1]
    return Result(
        id=job.id,
        occurrence=job.occurrence,
        choice=request.choice or 0,
        text="".join(answer.texts),
        prompt_token_ids=job.prompt.tolist(),
        token_ids=answer.tokens.tolist(),
        finish_reason=answer.finish_reason,
        error=answer.error and located(answer.error, request.origin),
        prompt_tokens=job.prompt_tokens,
        cached_tokens=job.cached_tokens,
        new_tokens=len(answer.tokens),
        draft_tokens=job.draft_tokens,
        accepted_draft_tokens=job.accepted_draft_tokens,
        draft_steps=job.draft_steps,
        preemptions=job.preemptions,
        released_at=job.released + unix_offset,
        queue_s=admitted - job.released,
        prefill_s=times[0] - admitted,
        decode_s=times[-1] - times[0],
        itl_ms=[round((later - earlier) * 1000, 3) for earlier, later in pairwise(times)],
        logprobs=answer.logprobs if request.logprobs else None,
        top_logprobs=[outcome.top for outcome in answer.outcomes] if request.top_logprobs else None,
        prompt_logprobs=[None, *(logprob for logprob, _ in scores)] if request.prompt_logprobs else None,
        prompt_top_logprobs=(
            [[], *(outcome.top for _, outcome in scores if outcome)]
            if request.prompt_logprobs and request.top_logprobs
            else None
        ),
        drafted=answer.drafted,
        meta=request.meta,
        request=request.to_fields(),
        adapter=job.adapter.key if job.adapter else None,
        engine=engine,
    )


def located(message: str, origin: str | None) -> str:
    return f"{origin}: {message}" if origin else message
