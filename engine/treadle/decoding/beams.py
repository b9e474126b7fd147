"""Beam search. Each beam is an answer and a sequence, forked from its parent's on shared pages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import islice, takewhile

from msgspec import Struct

from treadle._cpu import NO_TOKEN_ALLOWED, NON_FINITE_LOGITS
from treadle.backends.batch import Span, Steering
from treadle.decoding.answer import Answer
from treadle.decoding.job import Job
from treadle.scheduling.pages import PagePool, Sequence


class Beam(Struct):
    answer: Answer
    score: float = 0.0
    parent: int = 0  # its place among the beams of the step before


class Search(Job, ABC):
    _depth = 0  # the tokens that each live beam has
    _settled = 0  # those of them that all beams share for good
    _parked = False  # its only sequence is the start that all beams share

    @cached_property
    def _live(self) -> list[Beam]:
        return [Beam(self.answer)]

    @cached_property
    def _ended(self) -> list[Beam]:
        return []

    @abstractmethod
    def _select(self, children: Iterator[Beam]) -> tuple[list[Beam], Beam | None]:
        """Takes the children, best first. Returns those that go on, and the winner once there is one."""

    def lost_pages(self) -> None:
        """Beams that started again one by one would each compute the prompt, in pages of their own."""
        super().lost_pages()
        if len(self.sequences) > 1:
            places = zip(*(sequence.tokens[:-1] for sequence in self.sequences), strict=True)
            shared = [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, places)]
            self.sequences, self._parked = [Sequence(shared, self.sequences[0].root)], True

    def take_text(self) -> str:
        if self.answer.finish_reason:
            return super().take_text()
        start, self.shown, self.new_tokens = self.shown, self._settled, self._depth
        return "".join(self.answer.texts[start : self.shown])

    def _choosing_spans(self) -> list[Span]:
        self.outputs = 0 if self._parked else len(self._live)
        if self._parked:
            return [self._span(self.sequences[0], 0)]
        self._steerings: list[Steering] = [self._steer(beam.answer) for beam in self._live]
        return [
            self._span(each, 1, steering)
            for each, steering in zip(self.sequences, self._steerings, strict=True)
        ]

    def _choose(
        self, pool: PagePool, sampled: list[int], logprobs: list[float], row: int, now: float
    ) -> None:
        for sequence in self.sequences:
            pool.advance(sequence, sequence.stop)
        if self._parked:
            self._parked, self.prefilling = False, True
            self._branch(pool, [0] * len(self._live))
            return
        if NON_FINITE_LOGITS in sampled[row : row + self.outputs]:
            self.answer.commit(NON_FINITE_LOGITS, 0, None, now)
            return
        live, winner = self._select(self._children(now))
        if winner:
            self.answer = winner.answer
        elif live:
            self._live, self.answer = live, live[0].answer
            self._depth += 1
            self._branch(pool, [beam.parent for beam in live])
        elif any(steering.outcomes[0].branches for steering in self._steerings):
            for sequence in self.sequences:  # every branch completed a ban, so others are needed
                pool.truncate(sequence, sequence.stop - 1)
        elif self._ended:
            self.answer = self._ended[0].answer
        else:
            self.answer.commit(NO_TOKEN_ALLOWED, 0, None, now)

    def _children(self, now: float) -> Iterator[Beam]:
        """The beams with each of their next tokens, best first. A child is made only when it is asked for."""
        offers = [
            (beam.score + score, parent, token, logprob, steering.outcomes[0])
            for parent, (beam, steering) in enumerate(zip(self._live, self._steerings, strict=True))
            for token, score, logprob in steering.outcomes[0].branches
        ]
        for score, parent, token, logprob, outcome in sorted(offers, key=lambda offer: -offer[0]):
            source = self._live[parent].answer
            answer = source.copy()
            if answer.commit(token, logprob, outcome, now) or answer.finish_reason:
                yield Beam(answer, score, parent)
            else:
                source.excluded.setdefault(self._depth, []).append(token)

    def _branch(self, pool: PagePool, parents: list[int]) -> None:
        """A parent's first child takes over its sequence, and the others fork it."""
        old, self.sequences = self.sequences, []
        for place, parent in enumerate(parents):
            self.sequences.append(pool.fork(old[parent]) if parent in parents[:place] else old[parent])
        for sequence, beam in zip(self.sequences, self._live, strict=True):
            sequence.tokens += beam.answer.tokens[len(sequence.tokens) - self.prompt_tokens :]
        for place in set(range(len(old))).difference(parents):
            pool.shrink(old[place], 0)


class WholeSequenceSearch(Search):
    """As in transformers. Nothing is shown until the best answer is known."""

    def _branches(self) -> int:
        return max(2, 1 + len(self.stop_tokens)) * self.width

    def _select(self, children: Iterator[Beam]) -> tuple[list[Beam], Beam | None]:
        request, width, ended = self.request, self.width, self._ended
        length = (self._depth + 1) ** request.length_penalty
        last = self._depth + 1 == request.max_new_tokens
        live: list[Beam] = []
        for rank, child in enumerate(islice(children, width) if last else children):
            if child.answer.finish_reason == "error":
                return [], child
            if not child.answer.finish_reason:
                live.append(child)
            elif rank < width:
                ended.append(Beam(child.answer, child.score / length))
            if len(live) == width:
                break
        ended.sort(key=lambda beam: -beam.score)
        del ended[width:]
        full = len(ended) == width
        if ended and (
            not live or (full and (request.early_stopping or live[0].score / length <= ended[-1].score))
        ):
            return [], self._ranked(request.choice or 0)
        return live, None

    def _ranked(self, rank: int) -> Beam:
        if rank < len(self._ended):
            return self._ended[rank]
        self.answer.end("error", f"the search found only {len(self._ended)} of the `n` answers")
        return Beam(self.answer)


class LookAheadSearch(Search):
    """Beams run `beam_length` tokens ahead. The best one's first token is then kept, and shown."""

    def _branches(self) -> int:
        return self.width

    def _select(self, children: Iterator[Beam]) -> tuple[list[Beam], Beam | None]:
        beams = sorted([*self._ended, *islice(children, self.width)], key=lambda beam: -beam.score)
        del beams[self.width :]
        # A score only falls, so a beam that has ended in the lead will keep it.
        for beam in beams:
            if beam.answer.finish_reason == "error" or (beam is beams[0] and beam.answer.finish_reason):
                return [], beam
        if beams and self._depth + 1 - self._settled >= (self.request.beam_length or 1):
            kept = slice(self._settled, self._settled + 1)
            beams = [beam for beam in beams if beam.answer.tokens[kept] == beams[0].answer.tokens[kept]]
            self._settled += 1
        self._ended[:] = [beam for beam in beams if beam.answer.finish_reason]
        return [beam for beam in beams if not beam.answer.finish_reason], None
