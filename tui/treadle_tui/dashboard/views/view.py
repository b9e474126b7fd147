"""What the views have in common."""

from dataclasses import dataclass
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style

from treadle_tui.board import Board
from treadle_tui.dashboard.drawing import Line, cells, fit, wrap
from treadle_tui.dashboard.palette import Palette
from treadle_tui.debugger import Debugger
from treadle_tui.job import Job
from treadle_tui.text import visible

LABEL_CELLS = 10


@dataclass(frozen=True)
class Scene:
    board: Board
    debugger: Debugger
    job: Job  # the selected one
    ink: Palette
    width: int
    height: int

    def say(self, text: str, style: Style | None = None) -> list[Line]:
        return [[Segment(line, style or self.ink.muted)] for line in wrap(text, self.width)]

    def fact(self, label: str, text: str, style: Style | None = None) -> list[Line]:
        ink = self.ink
        return [
            [
                Segment(("" if index else label).ljust(LABEL_CELLS), ink.muted),
                Segment(line, style or ink.text),
            ]
            for index, line in enumerate(wrap(text, self.width - LABEL_CELLS))
        ]

    def columns(self, blocks: list[tuple[list[Line], int]], height: int) -> list[Line]:
        """Blocks of lines, each with its width, and a rule of three cells between them."""
        rule = Segment(" │ ", self.ink.faint)
        return [
            [
                segment
                for lines, width in blocks
                for segment in (rule, *fit(lines[y] if y < len(lines) else [], width, self.ink))
            ][1:]
            for y in range(height)
        ]


class View:
    needs_engine: ClassVar[bool] = True
    grows: ClassVar[bool] = False  # so its end stays in sight

    def lines(self, scene: Scene) -> list[Line]:
        """All of them. The panel scrolls through any that do not fit."""
        raise NotImplementedError


def spelt(token: str) -> str:
    """A token's text with its spaces visible."""
    return visible(token).replace(" ", "·") or "∅"


def quoted(text: str) -> str:
    return f"“{visible(text)}”"


def flowed(pieces: list[Segment], width: int) -> list[Line]:
    """Short segments, in as many lines as they need."""
    lines: list[Line] = [[]]
    room = width
    for piece in pieces:
        if (size := cells(piece.text)) > room and lines[-1]:
            lines.append([])
            room = width
        lines[-1].append(piece)
        room -= size
    return lines
