"""The last line: the keys that apply, a message, or an answer as it is typed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rich.segment import Segment
from textual import events

from treadle.errors import TreadleError
from treadle_tui.dashboard.canvas import Canvas
from treadle_tui.dashboard.drawing import Line, cells, fit, head, length, spread, tail, wrap
from treadle_tui.dashboard.palette import Palettes

# Where they do not all fit, the last ones are left out.
_JOB = {"p": "pause", "x": "cancel"}
_STEPPING = {"n": "step", "c": "continue", "u": "until", "b": "break"}
_MORE = {"i": "prompt", "o": "options", "y": "copy", "^p": "commands"}
KEYS = {
    "table": {"⏎": "details", "/": "filter", "space": "halt", "i": "prompt", **_JOB}
    | {"s": "sort", "f": "follow", "v": "charts", "1-7": "views", "b": "break", **_MORE},
    "halted": _STEPPING
    | {"[ ]": "look back", "1-7": "views", "N": "steps", "tab": "scroll", **_JOB, **_MORE},
    "view": {"space": "halt", "1-7": "views", "tab": "scroll", "esc": "close", "b": "break", **_JOB, **_MORE},
    "scrolling": {"↑↓": "scroll", "tab": "table", "esc": "close", **_STEPPING, "space": "halt", **_MORE},
    "tokens": {"←→": "token", "↑↓": "candidate", "⏎": "branch", "m": "colours", "tab": "table"}
    | {"< >": "unlikely", "=": "force id", "esc": "close", **_STEPPING},
    "chat": {"i": "prompt", "a": "reply", "R": "regenerate", "e": "edit", "y": "copy", "3": "tokens"}
    | {"W": "save", "o": "options", "+": "add file", "tab": "scroll", **_JOB, "^p": "commands"},
    "details": {"esc": "back", "←→": "other job", "tab": "next pane", **_JOB, "y": "copy", "3": "tokens"},
    "writing": {"⏎": "send", "^j": "new line", "^n": "new chat", "^o": "options", "esc": "leave"}
    | {"^r": "regenerate", "↑↓": "history", "^p": "commands"},
}
LAST_KEYS, LAST_KEYS_WRITING = {"?": "help", "q": "quit"}, {"^c": "quit"}
FILTER_KEYS = {"⏎": "keep", "esc": "clear"}
FILTER_HINT = "a stage, running, done, or any text; ! negates"
QUESTION_KEYS = {"⏎": "ok", "esc": "cancel"}
MESSAGE_LINES = 3


@dataclass
class Question:
    label: str
    hint: str  # shown while there is no text
    answer: Callable[[str], object]  # may raise `TreadleError`, and then the question stays
    text: str = ""


def edited(text: str, event: events.Key | events.Paste) -> str | None:
    """A line of text after a key, or None if the key is not for typing."""
    if isinstance(event, events.Paste):
        return text + event.text
    if event.key in {"backspace", "ctrl+u"}:
        return text[:-1] if event.key == "backspace" else ""
    return f"{text}{event.character}" if event.is_printable else None


class Footer(Canvas):
    """Textual's own footer and text box are laid out anew at each change, which takes a tenth of a second."""

    def __init__(self, palettes: Palettes, typed: Callable[[], str | None], mode: Callable[[], str]):
        """`typed` gives the table's filter while keys go to it, and `mode` one of `KEYS`."""
        super().__init__()
        self.question: Question | None = None
        self._ink = palettes.band
        self._typed, self._mode = typed, mode
        self._message, self._bad = "", False
        self._lines = 1

    def say(self, message: str, bad: bool = False) -> None:
        """It stays until the next key."""
        self._message, self._bad = message, bad
        lines = min(MESSAGE_LINES, len(wrap(message, self.size.width - 4))) + bool(message and self.question)
        if lines != self._lines:
            self.styles.height = self._lines = lines

    def take(self, event: events.Key | events.Paste) -> None:
        """For the open question."""
        question = self.question
        assert question
        key = event.key if isinstance(event, events.Key) else ""
        if (text := edited(question.text, event)) is not None:
            question.text = text
        elif key in {"enter", "escape"}:
            self.question = None
            try:
                if key == "enter":
                    question.answer(question.text)
            except TreadleError:
                self.question = question
                raise

    def draw(self, width: int, height: int) -> list[Line]:
        ink = self._ink
        lines: list[Line] = []
        if self._message:
            text, room = "✗ " * self._bad + self._message, height - bool(self.question)
            style = ink.error if self._bad else ink.strong
            lines = [[Segment(f" {line}", style)] for line in wrap(text, width - 2)[:room]]
        if question := self.question:
            lines.append(self._box(f"{question.label} ", question.text, question.hint, QUESTION_KEYS, width))
        elif (typed := self._typed()) is not None:
            lines = [self._box("/", typed, FILTER_HINT, FILTER_KEYS, width)]
        elif not lines:
            lines = [self._fitting_keys(self._mode(), width)]
        return [fit([], width, ink)] * (height - len(lines)) + [
            fit(line, width, ink) for line in lines[-height:]
        ]

    def _fitting_keys(self, mode: str, width: int) -> Line:
        line: Line = []
        last = self._keys(LAST_KEYS_WRITING if mode == "writing" else LAST_KEYS, width)
        for key, name in KEYS[mode].items():
            if length(longer := line + self._keys({key: name}, width)) + length(last) > width:
                break
            line = longer
        return line + last

    def _keys(self, keys: Mapping[str, str], width: int) -> Line:
        ink, gap = self._ink, " " * (width > 84)
        return [
            segment
            for key, name in keys.items()
            for segment in (Segment(f" {key}", ink.brand), Segment(f" {name}{gap}", ink.text))
        ]

    def _box(self, label: str, text: str, hint: str, keys: Mapping[str, str], width: int) -> Line:
        ink = self._ink
        right = self._keys(keys, width) if text or cells(label + hint) + 24 <= width else []
        room = width - cells(label) - length(right) - 3
        typed = Segment(tail(f"{text}▏", room).rstrip(), ink.strong)
        left = [Segment(f" {label}", ink.brand), typed, Segment("" if text else head(hint, room), ink.muted)]
        return spread(left, right, width, ink)
