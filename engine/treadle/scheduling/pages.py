"""The cache's pages. Each is exactly one of free, held by sequences, or cached for whoever needs it next."""

from array import array
from collections import OrderedDict
from typing import NamedTuple

from treadle.scheduling.prefixes import ROOT, PrefixIndex


class Sequence:
    """Tokens that are known, of which the first `computed` have keys and values in `pages`."""

    __slots__ = (
        "computed",
        "indexed",
        "job",
        "pages",
        "passed_over",
        "preempted",
        "reason",
        "stop",
        "tokens",
    )

    def __init__(self, job: int, tokens: list[int]):
        self.job = job
        self.tokens = array("i", tokens)
        self.pages = array("i")
        self.computed = 0
        self.indexed = 0  # tokens that others can find
        self.stop = 0  # what `computed` will be after the step that is planned
        self.passed_over = 0
        self.preempted = False
        self.reason = ""  # why it waits


class Match(NamedTuple):
    pages: list[int]  # whole ones, to share
    partial: int | None  # the page whose first tokens follow those, to copy
    tokens: int


class PagePool:
    def __init__(self, size: int, page_tokens: int):
        self.size = size
        self.page_tokens = page_tokens
        self.holders = [0] * size
        self.free = list(reversed(range(size)))  # a stack, so that memory already in use is used again first
        # Longest unused first. Sequences let go from their last page, so children come before parents.
        self.cached: OrderedDict[int, None] = OrderedDict()
        self.index = PrefixIndex()

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def match(self, tokens: "array[int]") -> Match:
        """The longest computed prefix that leaves the last token, whose logits are needed."""
        size, wanted = self.page_tokens, len(tokens) - 1
        pages: list[int] = []
        while True:
            start = len(pages) * size
            count, page = self.index.best_match(
                pages[-1] if pages else ROOT, tokens[start : min(start + size, wanted)]
            )
            if count < size:
                return Match(pages, page if count else None, start + count)
            pages.append(page)

    def pages_needed(self, sequence: Sequence, match: Match) -> int:
        """How far `available` falls if the sequence starts from the match and computes all that it knows."""
        return self.pages_for(len(sequence.tokens)) - sum(self.holders[page] > 0 for page in match.pages)

    def attach(self, sequence: Sequence, match: Match) -> tuple[int, int] | None:
        """Starts a sequence from a match. Returns the source and target of a page copy that this needs."""
        for page in match.pages:
            self._hold(page)
        sequence.pages.extend(match.pages)
        sequence.computed = match.tokens
        sequence.indexed = len(match.pages) * self.page_tokens
        self.grow(sequence, len(sequence.tokens))
        if match.partial is None:
            return None
        # Growing may have evicted the source, but nothing is written to it until the step runs.
        return match.partial, sequence.pages[len(match.pages)]

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Makes room for that many tokens, or changes nothing and returns False."""
        missing = self.pages_for(tokens) - len(sequence.pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            page = self.free.pop() if self.free else self.cached.popitem(last=False)[0]
            self.index.discard(page)
            self.holders[page] = 1
            sequence.pages.append(page)
        return True

    def shrink(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.pages) > self.pages_for(tokens):
            self._drop(sequence.pages.pop())

    def publish(self, sequence: Sequence) -> None:
        """Lets others find what the sequence has computed. Computed slots are never written again."""
        size, pages = self.page_tokens, sequence.pages
        for number in range(sequence.indexed // size, self.pages_for(sequence.computed)):
            parent = pages[number - 1] if number else ROOT
            tokens = sequence.tokens[number * size : min((number + 1) * size, sequence.computed)]
            self.index.discard(pages[number])
            count, twin = self.index.best_match(parent, tokens)
            if count < len(tokens):
                self.index.add(pages[number], parent, tokens)
            elif count == size:  # the same page was computed twice; one copy will do
                self._hold(twin)
                self._drop(pages[number])
                pages[number] = twin
        sequence.indexed = sequence.computed

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self.shrink(sequence, 0)
        sequence.computed = sequence.indexed = 0

    def _hold(self, page: int) -> None:
        self.cached.pop(page, None)
        self.holders[page] += 1

    def _drop(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page] == 0:
            if page in self.index:
                self.cached[page] = None
            else:
                self.free.append(page)
