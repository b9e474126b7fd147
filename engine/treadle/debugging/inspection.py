"""Replays one job with the sampler's trace on. The live cache is left exactly as it was."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain

from msgspec.structs import replace

from treadle.assembly import Assembly
from treadle.backends.batch import Outcome
from treadle.commands import Inspect
from treadle.decoding.drafting.costs import StepCost
from treadle.decoding.drafting.drafter import Drafter, give_draft
from treadle.decoding.generator import Generator
from treadle.decoding.job import Job
from treadle.decoding.text import BROKEN, Pieces
from treadle.errors import RequestError
from treadle.events import Candidate, InspectedToken, Inspection, Origin, Rewound
from treadle.request import Request
from treadle.scheduling.pages import PagePool

CANDIDATES = 10
TOKENS_OF_A_CHARACTER = 4
# The sampler's names for what it is handed each step.
CONTROLS = {"mask": "the constraint", "excluded": "banned_strings"}


class _Loan(PagePool):
    """Reads the prompt's pages where the live pool has them, and writes to its free pages, or else to any."""

    def __init__(self, live: PagePool, job: Job, before_writing: Callable[[int], object]):
        super().__init__(live.size, live.page_tokens)
        self._in_use = set(range(live.size)).difference(live.free)
        self._before_writing = before_writing
        # Endless generation leaves its prompt behind, and then needs the room.
        for sequence in () if job.request.endless else job.sequences:
            parent: int | str = sequence.root
            for number, page in enumerate(live.match(sequence).pages):
                if page not in self.index:
                    self.index.add(
                        page, parent, sequence.tokens[number * self.page_tokens :][: self.page_tokens]
                    )
                self.holders[page], parent = 1, page
        self.free = [page for page in chain(self._in_use, live.free) if not self.holders[page]]

    def _take(self) -> int:
        page = super()._take()
        if page in self._in_use:
            self._in_use.remove(page)
            self._before_writing(page)
        return page


class _Recital(Drafter):
    """Drafts what the job said the first time, so that a replay goes as fast as a prompt."""

    def __init__(self, tokens: list[int]):
        super().__init__(StepCost(1, 1), None)
        self._tokens = tokens

    def propose(self, decoding: list[Job], pool: PagePool, *, rows: int, budget: int) -> None:
        [job] = decoding
        said = job.answer.tokens.tolist()
        if job.width == 1 and said == self._tokens[: len(said)]:
            give_draft(job, self._tokens[len(said) : -1][: min(budget, job.draft_room)], pool, "ngram")


def inspect(assembly: Assembly, order: Inspect) -> Inspection:
    try:
        request, order = _completed(assembly, order)
        job = assembly.make_job(0, replace(request, stop_when=None, occurrence=0), 0, trace=CANDIDATES)
        tokens = list(order.token_ids)
        rewinds = _replay(assembly, job, tokens, order.finish_reason)
    except RequestError as error:
        return Inspection(order.key, error=str(error))
    answer, pieces = job.answer, assembly.preparer.vocabulary.pieces
    drafted = {place for start, count in order.drafted for place in range(start, start + count)}
    rows = [*zip(answer.tokens, answer.outcomes, strict=True), *([answer.stopper] if answer.stopper else [])]
    texts = list(_texts([token for token, _ in rows], pieces))
    inspected = []
    for place, (token, outcome) in enumerate(rows):
        candidates = _candidates(outcome, job, place, pieces.spelling)
        origin = _origin(job, place, candidates) or ("drafted" if place in drafted else "sampled")
        probability = next(each.raw for each in candidates if each.token == token)
        inspected.append(InspectedToken(token, texts[place], origin, probability, candidates))
    return Inspection(
        order.key,
        prompt=assembly.checkpoint.tokenizer.decode(job.prompt.tolist(), skip_special_tokens=False),
        tokens=inspected,
        rewinds=rewinds,
        error=None if answer.tokens.tolist() == tokens else answer.error or "the replay gave other tokens",
    )


def _completed(assembly: Assembly, order: Inspect) -> tuple[Request, Inspect]:
    if order.job is None:
        return Request.from_fields(order.request), order
    if not (live := assembly.generator.jobs.get(order.job)):
        raise RequestError(f"job {order.job} has finished, so inspect its result")
    return live.request, replace(order, token_ids=live.answer.tokens.tolist(), drafted=live.answer.drafted)


def _replay(assembly: Assembly, job: Job, tokens: list[int], finish_reason: str | None) -> list[Rewound]:
    live, request = assembly.generator, job.request
    # A search goes on past the end of its winner.
    searched = max(request.num_beams, request.beams) > 1 and finish_reason not in {
        None,
        "cancelled",
        "callback",
    }
    to_its_end = searched or finish_reason == "stop_token"
    with ExitStack() as restore:
        pool = _Loan(live.scheduler.pool, job, lambda page: restore.callback(live.backend.save_page(page)))
        generator = Generator(
            live.backend, _Recital(tokens), assembly.ready.engine, pool, assembly.options, live.clock
        )
        generator.add(job)
        while generator.has_work and (searched or job.new_tokens <= len(tokens)):
            if job.answer.tokens.tolist() == tokens and not to_its_end and not job.scoring:
                break
            generator.step()
    return [event for event in generator.events if type(event) is Rewound]


def _texts(tokens: list[int], pieces: Pieces) -> Iterator[str]:
    """A character that spans tokens goes to the last of them, and the others have no text."""
    begun: list[int] = []
    for token in tokens:
        if BROKEN not in (text := pieces.spelling(token)):
            begun = []
        elif (text := pieces.decode([*begun, token])).endswith(BROKEN) and len(begun) < TOKENS_OF_A_CHARACTER:
            begun, text = [*begun, token], ""
        else:
            begun = []
        yield text


def _candidates(outcome: Outcome, job: Job, place: int, spelling: Callable[[int], str]) -> list[Candidate]:
    controls = CONTROLS | ({"mask": "token_healing"} if job.request.token_healing and place == 0 else {})
    return [
        Candidate(token, spelling(token), math.exp(logprob), final, controls.get(control, control))
        for token, logprob, final, control in outcome.trace or ()
    ]


def _origin(job: Job, place: int, candidates: list[Candidate]) -> Origin | None:
    if place == len(job.answer.tokens):
        return "stop"
    if place == 0 and job.healed is not None:
        return "healed"
    if place < len(job.request.forced_tokens):
        return "forced"
    allowed = sum(each.removed_by != CONTROLS["mask"] for each in candidates)
    return "forced" if job.answer.grammar and allowed == 1 else None
