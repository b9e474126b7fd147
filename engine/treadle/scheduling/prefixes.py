"""Finds computed pages by their content."""

from array import array
from bisect import bisect_left, insort

Parent = int | str  # a page, or for a first page the root that its sequence names
TOKEN_BYTES = array("i").itemsize


class PrefixIndex:
    """A tree of pages. A page's keys and values depend on its own tokens and on its parent's.

    Siblings are kept sorted, so the one that agrees longest with some tokens is next to where they would go.
    """

    def __init__(self) -> None:
        self._children: dict[Parent, list[tuple[bytes, int]]] = {}
        self._entries: dict[int, tuple[Parent, bytes]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._entries

    def length(self, page: int) -> int:
        """How many of its tokens can be found."""
        return len(self._entries[page][1]) // TOKEN_BYTES if page in self._entries else 0

    def best_match(self, parent: Parent, tokens: "array[int]") -> tuple[int, int]:
        """How many of the tokens the best child of `parent` starts with, and that page."""
        content = tokens.tobytes()
        siblings = self._children.get(parent, [])
        place = bisect_left(siblings, (content,))
        neighbours = siblings[max(place - 1, 0) : place + 1]
        return max(((_common_tokens(content, other), page) for other, page in neighbours), default=(0, -1))

    def add(self, page: int, parent: Parent, tokens: "array[int]") -> None:
        content = tokens.tobytes()
        self._entries[page] = parent, content
        insort(self._children.setdefault(parent, []), (content, page))

    def discard(self, page: int) -> None:
        if page not in self._entries:
            return
        assert page not in self._children, "a page must outlive its children"
        parent, content = self._entries.pop(page)
        siblings = self._children[parent]
        del siblings[bisect_left(siblings, (content, page))]
        if not siblings:
            del self._children[parent]


def _common_tokens(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (size * 8 - difference.bit_length()) // (8 * TOKEN_BYTES)
