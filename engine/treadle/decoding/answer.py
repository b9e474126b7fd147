"""What a job has generated. Every token, sampled, drafted, forced or from a beam, passes through `commit`."""

from array import array
from collections.abc import Callable
from copy import copy

from treadle._cpu import NO_TOKEN_ALLOWED
from treadle.backends.batch import Outcome
from treadle.decoding.bans import Bans
from treadle.decoding.grammar import Grammar
from treadle.decoding.samplers import failure
from treadle.decoding.text import TextStream
from treadle.events import FinishReason
from treadle.request import Request, listed

LOOP_REPEATS = 3


class Answer:
    __slots__ = (
        "_bans", "_least", "_loop_window", "_most", "_stop_tokens", "_stop_when", "_stream", "drafted",
        "error", "excluded", "finish_reason", "grammar", "held", "logprobs", "outcomes", "stopper",
        "taken_back", "texts", "times", "tokens",
    )  # fmt: skip

    def __init__(
        self, request: Request, stop_tokens: frozenset[int], stream: TextStream, grammar: Grammar | None
    ):
        self._least, self._most = request.min_new_tokens, request.max_new_tokens
        self._loop_window, self._stop_when = request.loop_window, request.stop_when
        self._stop_tokens = stop_tokens
        self._stream = stream
        self._bans = Bans(tuple(listed(request.banned_strings))) if request.banned_strings else None
        self.grammar = grammar
        # These have an entry for each token. `texts` gets one more at the end.
        self.tokens = array("i")
        self.logprobs: list[float] = []
        self.outcomes: list[Outcome] = []  # only where the job is steered
        self.times: list[float] = []
        self.texts: list[str] = []
        self.held = 0  # the last tokens, which a ban may yet take back
        self.excluded: dict[int, list[int]] = {}  # by place: tokens that led to a ban
        self.drafted: list[tuple[int, int]] = []  # as in `Result`
        self.taken_back = array("i")  # by the last rewind
        self.stopper: tuple[int, Outcome] | None = None  # the stop token, where the job is steered
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None

    def copy(self) -> "Answer":
        twin = copy(self)
        twin.tokens, twin.logprobs, twin.outcomes = self.tokens[:], self.logprobs[:], self.outcomes[:]
        twin.times, twin.texts, twin.excluded = self.times[:], self.texts[:], {}
        twin._stream = self._stream.copy()
        twin._bans = self._bans and self._bans.copy()
        twin.grammar = self.grammar and self.grammar.copy()
        return twin

    def commit(self, token: int, logprob: float, outcome: Outcome | None, now: float) -> bool:
        """True if the token is kept and more may follow. Otherwise the answer has ended or was rewound."""
        if token < 0 or token in self._stop_tokens:
            return self._end_without(token, outcome)
        stream, bans, grammar = self._stream, self._bans, self.grammar
        before = stream.copy() if bans else stream
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.times.append(now)
        if outcome:
            self.outcomes.append(outcome)
        count = len(self.tokens)
        self.texts.append(stream.push(token, count >= self._least))
        if bans:
            banned = bans.push(before, stream)
            self.held = len(bans.held)
            if banned:
                return self._rewind(count - banned[0], banned[1])
        if grammar and not grammar.push(token):
            return self.end("error", grammar.error) if grammar.error else self.end("grammar")
        if stream.stopped:
            return self.end("stop_string")
        if self._loop_window and count >= self._least and _loops(self.tokens, self._loop_window):
            return self.end("loop")
        if self._stop_when and not self._ask(self._stop_when):
            return False
        return count < self._most or self.end("length")

    def end(self, reason: FinishReason, error: str | None = None) -> bool:
        self.finish_reason, self.error, self.held = reason, error, 0
        self.texts.append(self._stream.flush())
        return False

    def settle(self) -> None:
        """Puts the tokens so far beyond the reach of bans."""
        if self._bans:
            self._bans.held, self.held = [], 0

    def unfinished_text(self) -> str:
        return "" if self.finish_reason else self._stream.flush()

    def _end_without(self, token: int, outcome: Outcome | None) -> bool:
        if self.grammar and self.grammar.error:  # a failed matcher allows only EOS
            return self.end("error", self.grammar.error)
        if token >= 0:
            self.stopper = (token, outcome) if outcome else None
            return self.end("stop_token")
        if token == NO_TOKEN_ALLOWED and self.grammar and self.grammar.satisfied:
            return self.end("grammar")
        return self.end("error", failure(token))

    def _rewind(self, count: int, stream: TextStream) -> bool:
        excluded = [*self.excluded.get(count, ()), self.tokens[count]]
        earliest = count - self.held
        self.excluded = {place: each for place, each in self.excluded.items() if earliest <= place < count}
        self.excluded[count] = excluded
        self.taken_back = self.tokens[count:]
        self.drafted = [(start, min(run, count - start)) for start, run in self.drafted if start < count]
        del self.tokens[count:], self.logprobs[count:], self.outcomes[count:], self.times[count:]
        del self.texts[count:]
        self._stream = stream.copy()
        if self.grammar:
            self.grammar.rewind(count)
        return False

    def _ask(self, stop_when: Callable[[str, list[int]], object]) -> bool:
        try:
            stop = bool(stop_when("".join(self.texts), self.tokens.tolist()))
        except Exception as error:
            return self.end("error", f"`stop_when` raised {error!r}")
        return self.end("callback") if stop else True


def _loops(tokens: "array[int]", window: int) -> bool:
    """Whether the last `window` tokens are one run of tokens over and over."""
    if len(tokens) < window:
        return False
    recent = tokens[-window:].tobytes()
    start = recent[: len(recent) - window // LOOP_REPEATS * tokens.itemsize]
    period = recent.find(start, 1)
    while period > 0 and period % tokens.itemsize:
        period = recent.find(start, period + 1)
    return period > 0 and recent[period:] == recent[:-period]
