"""The cache's pages. Each is exactly one of free, held by sequences, or cached for whoever needs it next."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from treadle.scheduling.prefixes import PrefixIndex

Copies = list[tuple[int, int]]  # the source and target of each page that is to be copied


class Sequence:
    """Tokens that are known, of which the first `computed` have keys and values in `pages`."""

    __slots__ = ("borrowed", "computed", "indexed", "pages", "root", "scored", "stop", "tokens")

    def __init__(self, tokens: Iterable[int], root: str = ""):
        self.tokens = array("i", tokens)
        self.root = root  # names whatever else its keys and values depend on
        self.pages = array("i")
        self.computed = 0
        self.indexed = 0  # tokens that others can find
        self.stop = 0  # what `computed` will be after the step that is planned
        self.borrowed = False  # others may rely on the slots after `computed`
        self.scored: int | None = None  # rows from here on are all needed for their logits

    def reusable(self) -> int:
        """How many tokens may come from the cache. The last one's logits are always needed."""
        return len(self.tokens) - 1 if self.scored is None else self.scored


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
        self.drafted = [0] * size  # the slots of each page that a draft model has computed too

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def match(self, sequence: Sequence) -> Match:
        """The longest computed prefix that it can use."""
        size, tokens, wanted = self.page_tokens, sequence.tokens, sequence.reusable()
        pages: list[int] = []
        while True:
            start = len(pages) * size
            count, page = self.index.best_match(
                pages[-1] if pages else sequence.root, tokens[start : min(start + size, wanted)]
            )
            if count < size:
                return Match(pages, page if count else None, start + count)
            pages.append(page)

    def pages_needed(self, sequence: Sequence, match: Match) -> int:
        """How far `available` falls if the sequence starts from the match and computes all that it knows."""
        return self.pages_for(len(sequence.tokens)) - sum(self.holders[page] > 0 for page in match.pages)

    def attach(self, sequence: Sequence, match: Match, copies: Copies) -> None:
        """Starts a sequence from a match."""
        for page in match.pages:
            self._hold(page)
        sequence.pages.extend(match.pages)
        sequence.computed = sequence.indexed = match.tokens
        if match.partial is not None:
            self._continue_from(match.partial, sequence, copies)
        self.grow(sequence, len(sequence.tokens))

    def fork(self, sequence: Sequence) -> Sequence:
        """Another sequence on the same pages. The last is copied when either is about to write to it."""
        self.shrink(sequence, sequence.computed)
        twin = Sequence(sequence.tokens, sequence.root)
        twin.computed, twin.indexed = sequence.computed, sequence.indexed
        twin.borrowed = sequence.borrowed = True
        twin.pages.extend(sequence.pages)
        for page in twin.pages:
            self.holders[page] += 1
        return twin

    def truncate(self, sequence: Sequence, computed: int) -> None:
        """Gives up the slots from `computed` on, so that other tokens can take their place."""
        self.shrink(sequence, computed)
        sequence.computed, sequence.indexed = computed, min(sequence.indexed, computed)
        sequence.borrowed = True

    def prepare(self, sequence: Sequence, copies: Copies) -> bool:
        """Gives the sequence slots of its own for all that it knows. False if pages ran out."""
        if sequence.borrowed and (slots := sequence.computed % self.page_tokens):
            page = sequence.pages[-1]
            if self.holders[page] > 1 and not self.available:
                return False
            if self.holders[page] > 1 or self.index.length(page) > slots:
                self._drop(sequence.pages.pop())
                self._continue_from(page, sequence, copies)
            else:
                self.drafted[page] = min(self.drafted[page], slots)
        sequence.borrowed = False
        return self.grow(sequence, len(sequence.tokens))

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records a step's work. Slots past `computed` held drafts that were not kept."""
        size, before = self.page_tokens, sequence.computed
        sequence.computed = computed
        if computed - before > 1 or computed % size == 0:
            self.publish(sequence)
        if (len(sequence.pages) - 1) * size >= len(sequence.tokens):
            self.shrink(sequence, len(sequence.tokens))

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Makes room for that many tokens, or changes nothing and returns False."""
        missing = self.pages_for(tokens) - len(sequence.pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            page = self._take()
            self.index.discard(page)
            self.holders[page], self.drafted[page] = 1, 0
            sequence.pages.append(page)
        return True

    def shrink(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.pages) > self.pages_for(tokens):
            self._drop(sequence.pages.pop())

    def publish(self, sequence: Sequence) -> None:
        """Lets others find what the sequence has computed. Computed slots are never written again."""
        size, pages = self.page_tokens, sequence.pages
        for number in range(sequence.indexed // size, self.pages_for(sequence.computed)):
            parent = pages[number - 1] if number else sequence.root
            tokens = sequence.tokens[number * size : min((number + 1) * size, sequence.computed)]
            if self.index.length(pages[number]) >= len(tokens):
                continue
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
        sequence.borrowed = False

    def forget(self) -> None:
        """Frees the pages that are only cached."""
        while self.cached:
            self.free.append(page := self.cached.popitem(last=False)[0])
            self.index.discard(page)

    def _continue_from(self, source: int, sequence: Sequence, copies: Copies) -> None:
        """Gives the sequence a copy of the page that holds its last computed tokens."""
        number, slots = divmod(sequence.computed, self.page_tokens)
        drafted = min(self.drafted[source], slots)
        # This may evict the source, but nothing is written to it until the step runs.
        self.grow(sequence, sequence.computed)
        copies.append((source, sequence.pages[number]))
        self.drafted[sequence.pages[number]] = drafted
        sequence.indexed = min(sequence.indexed, number * self.page_tokens)

    def _take(self) -> int:
        return self.free.pop() if self.free else self.cached.popitem(last=False)[0]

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
