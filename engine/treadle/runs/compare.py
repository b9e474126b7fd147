"""The answers on which two runs differ."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from treadle.runs.results import Results, Span
from treadle.runs.schedule import Key


class Difference(Struct, frozen=True):
    id: str
    at: int  # how many characters the two share before they part
    first: str
    second: str


class Comparison(Struct, frozen=True):
    same: int
    different: list[Difference]  # in input order
    only_first: int
    only_second: int


class _Answer(NamedTuple):
    order: tuple[int, ...]
    by_content: Key
    by_id: Key
    span: Span


def compare(first: Results, second: Results) -> Comparison:
    """Pairs completed jobs by their content, and those left, as after a change of --system, by their id."""
    left, right = _answers(first), _answers(second)
    pairs = _pair(left, right, "by_content") + _pair(left, right, "by_id")
    different = []
    for one, other in sorted(pairs):
        a, b = first.read(one.span), second.read(other.span)
        if a.text != b.text:
            different.append(Difference(a.id, shared_length(a.text, b.text), a.text, b.text))
    return Comparison(len(pairs) - len(different), different, len(left), len(right))


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def _answers(results: Results) -> set[_Answer]:
    return {
        _Answer(record.input_order, record.key, (record.id, *record.key[1:]), span)
        for span, record in results.scan()
        if record.completed
    }


def _pair(left: set[_Answer], right: set[_Answer], key: str) -> list[tuple[_Answer, _Answer]]:
    """Takes the pairs out of both sets."""
    partners = {getattr(answer, key): answer for answer in sorted(right, reverse=True)}
    pairs = [(one, other) for one in sorted(left) if (other := partners.pop(getattr(one, key), None))]
    left -= {one for one, _ in pairs}
    right -= {other for _, other in pairs}
    return pairs
