"""Guesses that a job goes on as it, or a job that has finished, did the last time that it said the same."""

from array import array

from treadle._cpu import longest_repeat
from treadle.decoding.drafting.costs import LEARNING_RATE

LONGEST_REPEAT = 32
# How often a guess is right after a repeat of each length, until the record says otherwise.
PRIOR_CHANCES = (*(length / (length + 3.5) for length in range(LONGEST_REPEAT)), 0.96)
LONGEST_DRAFT = 32
# Finished answers are found by runs of this many tokens, and the latest tokens are kept.
KEY_TOKENS = 4
LIBRARY_TOKENS = 1 << 16
END = -1  # follows each answer in the library


class Library:
    """Finished answers, each with the end of its prompt."""

    def __init__(self) -> None:
        self.chances = list(PRIOR_CHANCES)  # all jobs learn these together
        # When the newer shelf is full, the older one is given up.
        self._shelves: list[tuple[array[int], dict[int, int]]] = [(array("i"), {})]

    def add(self, tokens: "array[int]") -> None:
        if len(self._shelves[0][0]) > LIBRARY_TOKENS // 2:
            self._shelves = [(array("i"), {}), self._shelves[0]]
        text, places = self._shelves[0]
        tokens = tokens[-LIBRARY_TOKENS // 2 :]
        keys = map(hash, zip(*(tokens[start:] for start in range(KEY_TOKENS)), strict=False))
        places.update(zip(keys, range(len(text) + KEY_TOKENS, len(text) + len(tokens)), strict=False))
        text += tokens
        text.append(END)

    def find(self, tokens: "array[int]") -> "tuple[int, array[int], int] | None":
        """The length of a repeat of the tokens' ending, the text that it is in, and the place after it."""
        key = hash(tuple(tokens[-KEY_TOKENS:]))
        for text, places in self._shelves:
            if place := places.get(key):
                length, most = 0, min(LONGEST_REPEAT, place, len(tokens))
                while length < most and text[place - 1 - length] == tokens[-1 - length]:
                    length += 1
                return length, text, place
        return None


class Guesser:
    """One job's guesses. Each is scored against the token that came, whether or not it was drafted."""

    __slots__ = ("_chances", "_length", "_library", "_own_chances", "_seen", "_source", "_text", "_tokens")

    def __init__(self, library: Library):
        self._library = library
        self._tokens = self._text = array("i")  # the job's, and those in which its repeat was found
        self._seen = 0
        self._chances = self._own_chances = list(PRIOR_CHANCES)
        self._length = 0  # of the repeat
        self._source = 0  # the place of the token that followed it

    def chances(self, tokens: "array[int]", above: float, most: int) -> list[float]:
        """For each token of the draft, the chance that it and all before it are kept.

        `tokens` is the array of the last call with more appended, or another one.
        """
        self._catch_up(tokens)
        chances: list[float] = []
        length = self._length
        chance = self._chances[length]
        while chance > above and len(chances) < min(most, LONGEST_DRAFT):
            chances.append(chance)
            length += length < LONGEST_REPEAT
            chance *= self._chances[length]
        return chances

    def draft(self, count: int) -> list[int]:
        period = self._text[self._source : self._source + count].tolist()
        if END in period:
            return period[: period.index(END)]
        return (period * -(-count // len(period)))[:count]

    def _catch_up(self, tokens: "array[int]") -> None:
        text, chances, length = self._text, self._chances, self._length if tokens is self._tokens else 0
        for token in tokens[self._seen :] if length else ():
            right = text[self._source] == token
            chances[length] += LEARNING_RATE * (right - chances[length])
            if not right:
                length = 0
                break
            self._source += 1
            length += length < LONGEST_REPEAT
        self._tokens, self._seen, self._length = tokens, len(tokens), length
        if not length:
            self._length, self._source = longest_repeat(tokens, LONGEST_REPEAT)
            self._text, self._chances = tokens, self._own_chances
        if self._length < KEY_TOKENS and (found := self._library.find(tokens)) and found[0] > self._length:
            self._length, self._text, self._source = found
            self._chances = self._library.chances
