"""Lines of styled text. They are built from segments, so nothing in them is ever read as markup."""

import re
from collections.abc import Sequence
from functools import lru_cache

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.segment import Segment
from rich.style import Style

from treadle_tui.dashboard.palette import Palette
from treadle_tui.text import EIGHTHS, visible

Line = list[Segment]

_WORD = re.compile(r"\s*\S+|\s+")


def cells(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def length(line: Line) -> int:
    return sum(cells(segment.text) for segment in line)


def head(text: str, width: int) -> str:
    """The start of any text, on one line of exactly `width` cells."""
    start = text[: 2 * width + 2]  # enough, even with many characters of no width
    shown = visible(start)
    spare = width - cells(shown)
    if spare >= 0 and len(start) == len(text):
        return shown + " " * spare
    return set_cell_size(shown, width - 1) + "…" if width > 0 else ""


def tail(text: str, width: int) -> str:
    """The end of any text, on one line of exactly `width` cells."""
    if width <= 0:
        return ""
    shown = visible(text[-width:])
    size = cells(shown)
    if size > width or len(text) > width:
        shown = shown[max(0, len(shown) - width + 1) :]
        while (size := cells("…" + shown)) > width:
            shown = shown[(size - width + 1) // 2 :]
        shown = "…" + shown
    return shown + " " * (width - size)


def fit(line: Line, width: int, palette: Palette) -> Line:
    spare = width - length(line)
    if spare >= 0:
        return [*line, Segment(" " * spare, palette.text)] if spare else line
    return Segment.adjust_line_length(line, width, palette.text)


def spread(left: Line, right: Line, width: int, palette: Palette) -> Line:
    """`left` and `right` at the two ends of a line. The left gives way."""
    return fit(left, max(0, width - length(right)), palette) + right


def meter(parts: Sequence[tuple[float, Style]], total: float, width: int, palette: Palette) -> Line:
    """A bar of stacked amounts. It is full only when they reach the total."""
    line: Line = []
    amount_so_far, filled = 0.0, 0
    for amount, style in parts:
        amount_so_far += amount
        end = min(width, int(width * amount_so_far / total)) if total else 0
        if end > filled:
            line.append(Segment("━" * (end - filled), style))
            filled = end
    if filled < width:
        line.append(Segment("─" * (width - filled), palette.faint))
    return line


def graph(values: Sequence[float], width: int, height: int, style: Style, peak: float = 0) -> list[Line]:
    """A column for each of the latest values, scaled to `peak` or else the largest of them."""
    shown = list(values)[-width:] if width > 0 else []
    peak = peak or max(shown, default=0.0) or 1.0
    levels = [max(1, round(8 * height * value / peak)) for value in shown]
    rows = []
    for floor in range(8 * (height - 1), -1, -8):
        blocks = [
            EIGHTHS[0 if level <= floor else 8 if level > floor + 8 else level - floor] for level in levels
        ]
        rows.append([Segment("".join(blocks).rjust(width), style)])
    return rows


def box(
    title: Line, note: Line, body: Sequence[Line], width: int, palette: Palette, edge: Style | None = None
) -> list[Line]:
    """A frame with a title and a note in its top edge. The body gets `width - 4` cells."""
    edge = edge or palette.faint
    if length(title) + length(note) + 9 > width:
        note = []
    corner = [Segment(" ", edge), *note, Segment(" ─╮", edge)] if note else [Segment("╮", edge)]
    rule = "─" * (width - 4 - length(title) - length(corner))
    top = fit([Segment("╭─ ", edge), *title, Segment(" " + rule, edge), *corner], width, palette)
    sides = [[Segment("│ ", edge), *fit(line, width - 4, palette), Segment(" │", edge)] for line in body]
    return [top, *sides, [Segment(f"╰{'─' * (width - 2)}╯", edge)]]


def side_by_side(*blocks: Sequence[Line]) -> list[Line]:
    return [[segment for line in lines for segment in line] for lines in zip(*blocks, strict=True)]


def wrap(text: str, width: int) -> list[str]:
    """Any text, broken at spaces into lines of at most `width` cells."""
    return [line for paragraph in text.split("\n") for line in _wrap_paragraph(paragraph, max(2, width))]


@lru_cache(maxsize=1024)  # as an answer grows, only its last paragraph is wrapped again
def _wrap_paragraph(paragraph: str, width: int) -> list[str]:
    lines, room = [""], width
    for word in _WORD.findall(visible(paragraph, keep="\t").expandtabs(4)):
        size = cells(word)
        if size <= room:
            lines[-1] += word
            room -= size
        elif word := word.lstrip():
            pieces = chop_cells(word, width) or [word]  # it gives none for a word of no width
            if not lines[-1]:
                lines.pop()
            lines += pieces
            room = width - cells(pieces[-1])
    return lines
