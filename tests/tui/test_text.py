from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from treadle_tui.dashboard.drawing import head, tail, wrap
from treadle_tui.text import UNPRINTABLE, clock, duration, percent, rate, visible

awkward_text = st.text("ab [/\n\t\x1b\x9b\u202e漢é\u0301🙂", max_size=60)
widths = st.integers(2, 40)


def test_what_a_terminal_would_obey_becomes_visible():
    assert visible("a\x1b[2J\r\x07\x7f\x9b\u202e\udc80\n\t") == "a␛[2J␍␇␡<U+009B><U+202E><U+DC80>↵→"
    assert visible("a\n\tb\x1b", keep="\n\t") == "a\n\tb␛"
    assert visible("[b] 漢 👨‍👩‍👧") == "[b] 漢 👨‍👩‍👧"


def test_figures():
    assert [rate(None), percent(None), duration(None)] == ["-"] * 3
    assert [rate(1234.4), rate(2.04), percent(0.705 + 1e-9)] == ["1,234", "2.0", "71%"]
    assert [duration(0.0123), duration(1.26), duration(125), clock(3725)] == [
        "12 ms",
        "1.3 s",
        "2:05",
        "1:02:05",
    ]


def test_cut_text_says_that_it_is_cut():
    assert [head("abcdef", 4), tail("abcdef", 4), head("abcd", 4), tail("ab", 4)] == [
        "abc…",
        "…def",
        "abcd",
        "ab  ",
    ]


@given(awkward_text, widths)
def test_a_cell_has_exactly_its_width(text, width):
    for shown in (head(text, width), tail(text, width)):
        assert cell_len(shown) == width and not UNPRINTABLE.search(shown)


@given(awkward_text, widths)
def test_wrapping_fits_and_loses_only_spaces(text, width):
    lines = wrap(text, width)
    assert all(cell_len(line) <= width for line in lines)
    assert "".join("".join(lines).split()) == "".join(visible(text, keep="\n\t").split())
