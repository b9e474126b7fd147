"""Banned strings: which tokens must wait before they are shown, and how far back a match reaches."""

from bisect import bisect_right
from collections.abc import Iterator
from copy import copy
from functools import lru_cache
from typing import NamedTuple

from treadle.decoding.text import TextStream


class _Held(NamedTuple):
    """The state before a token that may yet be taken back."""

    stream: TextStream
    partial: str
    characters: int  # that the token added


@lru_cache(maxsize=64)
def _searchable(strings: tuple[str, ...]) -> list[str]:
    """Sorted, and none the start of another, so that a text can only match its two neighbours."""
    kept: list[str] = []
    for string in sorted(string.casefold() for string in strings):
        if not (kept and string.startswith(kept[-1])):
            kept.append(string)
    return kept


class Bans:
    def __init__(self, strings: tuple[str, ...]):
        self._bans = _searchable(strings)
        self._partial = ""  # the longest ending of the text that a ban starts with
        self.held: list[_Held] = []  # one for each of the last tokens

    def copy(self) -> "Bans":
        twin = copy(self)
        twin.held = self.held.copy()
        return twin

    def push(self, before: TextStream, after: TextStream) -> tuple[int, TextStream] | None:
        """Takes a token. If it completes a ban: how many tokens go, and the stream before them."""
        new = after.new.casefold()
        self.held.append(_Held(before, self._partial, len(new)))
        text, self._partial = self._partial + new, ""
        for ending, complete in self._matches(text):
            if complete:
                count = self._tokens_in(len(ending), after)
                stream, self._partial, _ = self.held[-count]
                del self.held[-count:]
                return count, stream
            self._partial = self._partial or ending
        del self.held[: len(self.held) - self._tokens_in(len(self._partial), after)]
        return None

    def _matches(self, text: str) -> Iterator[tuple[str, bool]]:
        """The endings that start with a ban, or that a ban starts with, longest first."""
        bans = self._bans
        for start in range(len(text)):
            ending = text[start:]
            place = bisect_right(bans, ending)
            if place and ending.startswith(bans[place - 1]):
                yield ending, True
            elif place < len(bans) and bans[place].startswith(ending):
                yield ending, False

    def _tokens_in(self, characters: int, stream: TextStream) -> int:
        """Of those held, from the start of a character. After a rewind, a match may start in shown text."""
        count = 0
        while (characters > 0 or stream.inside_a_character) and count < len(self.held):
            count += 1
            stream, _, added = self.held[-count]
            characters -= added
        return count
