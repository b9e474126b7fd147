"""One job in full: its figures and settings, its prompt, and its output as it grows."""

from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec
from rich.segment import Segment
from rich.style import Style
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from treadle.request import Request
from treadle.runs.schedule import given_fields
from treadle_tui.board import Board
from treadle_tui.dashboard.canvas import Canvas
from treadle_tui.dashboard.drawing import Line, box, head, wrap
from treadle_tui.dashboard.palette import Palette, Palettes
from treadle_tui.job import Job
from treadle_tui.text import counted, draft_outcome, duration, rate, whole

# Wrapping is done on the thread that shares the interpreter with the engine.
MAX_SHOWN_CHARACTERS = 200_000
LABEL_CELLS = 10
ID_CELLS = 32
FRAME_CELLS, FRAME_LINES = 4, 2

Paragraph = tuple[str, str, Style]  # a label or "", the text, and its style


class Pane(Canvas, can_focus=True):
    """Wrapped text that scrolls. While text grows its end stays in view, unless it is scrolled up."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("k", "scroll_up"),
        Binding("j", "scroll_down"),
        Binding("g", "scroll_home"),
        Binding("G", "scroll_end"),
        Binding("left,h", "app.select(-1)", priority=True),
        Binding("right,l", "app.select(1)", priority=True),
    ]

    def __init__(self, id: str, ink: Palette):
        super().__init__(id=id)
        self.title = id
        self._ink = ink
        self._growing = self._at_end = False
        self._paragraphs: list[Paragraph] = []
        self._wrapped: list[Paragraph] = []

    def show(self, paragraphs: list[Paragraph]) -> None:
        if paragraphs != self._paragraphs:
            self._paragraphs = paragraphs
            self._rewrap()

    def rewind(self, growing: bool) -> None:
        self.scroll_target_y = self.scroll_y = 0
        self._growing = self._at_end = growing
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        top, ink = round(self.scroll_y), self._ink
        if width <= FRAME_CELLS or height < FRAME_LINES:
            return []
        shown = self._wrapped[top : top + height - FRAME_LINES]
        lines = [[Segment(label, ink.muted), Segment(text, style)] for label, text, style in shown]
        lines += [[]] * (height - FRAME_LINES - len(lines))
        title = [Segment(self.title, ink.brand if self.has_focus else ink.strong)]
        return box(title, [], lines, width, ink, ink.done if self.has_focus else None)

    def watch_has_focus(self, _has_focus: bool) -> None:
        self.redraw()  # and not Textual's restyling

    def on_resize(self) -> None:
        self._rewrap()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        self._at_end = self._growing and round(new_value) >= self.max_scroll_y
        super().watch_scroll_y(old_value, new_value)

    def _rewrap(self) -> None:
        width = self.scrollable_content_region.width - FRAME_CELLS
        if width <= 0:
            return
        self._wrapped = []
        for label, text, style in self._paragraphs:
            indent = LABEL_CELLS if label else 0
            for index, line in enumerate(wrap(abridged(text), width - indent)):
                self._wrapped.append((("" if index else label).ljust(indent), line, style))
        self.set_line_count(len(self._wrapped) + FRAME_LINES)
        if self._at_end:
            self.scroll_target_y = self.scroll_y = self.max_scroll_y
        self.redraw()


class Details(Container):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "app.close_details", priority=True),
        Binding("tab", "app.focus_next"),
    ]

    def __init__(self, board: Board, palettes: Palettes):
        super().__init__()
        self._board = board
        self._ink = palettes.plain
        self._shown: object = None
        self._facts = Pane("facts", self._ink)
        self._prompt = Pane("prompt", self._ink)
        self.output = Pane("output", self._ink)
        self._panes = (self._facts, self._prompt, self.output)

    def compose(self) -> ComposeResult:
        yield from self._panes

    def show(self, job: Job) -> None:
        ink = self._ink
        if (job.number, job.request, ink.text) != self._shown:
            self._shown = job.number, job.request, ink.text
            name = "" if job.id == str(job.number) else f"  {head(job.id, ID_CELLS).rstrip()}"
            self._facts.title = f"job {job.number}{name}"
            for pane in self._panes:
                pane.rewind(growing=pane is self.output and not job.result)
            turns = [(head(role, LABEL_CELLS - 1).rstrip(), text, ink.text) for role, text in job.turns()]
            self._prompt.show(turns)
        self._facts.show(list(_facts(job, self._board, ink)))
        self.output.show([("", job.text, ink.text)])


def _facts(job: Job, board: Board, ink: Palette) -> Iterator[Paragraph]:
    why = job.error or board.why_waiting(job)
    yield "stage", f"{job.stage}: {why}" if why else job.stage, ink.stage(job.stage)
    if job.prompt_tokens or job.max_new_tokens:
        prompt, cached, new = (whole(job.told(f"{kind}_tokens")) for kind in ("prompt", "cached", "new"))
        tokens = f"{prompt} prompt, {cached} cached, {new} of {job.max_new_tokens:,} new"
        yield "tokens", tokens + (f", {rate(speed)} tok/s" if (speed := job.tokens_per_s) else ""), ink.text
        queue, prefill, decode = map(duration, job.timings(board.clock()))
        yield "time", f"queue {queue}, prefill {prefill}, decode {decode}", ink.text
    if job.held and not job.result:
        yield "held back", job.held, ink.prefill
    if job.draft_tokens:
        yield "drafts", draft_outcome(job.accepted_draft_tokens, job.draft_tokens), ink.text
    if job.preemptions:
        yield "preempted", counted(job.preemptions, "time"), ink.text
    if job.replica:
        yield "replica", str(job.replica), ink.text
    if job.result and job.result.faults:
        yield "faults", ", ".join(job.result.faults), ink.text
    request = job.request
    if isinstance(request, Request):
        if request.n > 1:
            yield "choice", f"{request.choice or 0}, of 0 to {request.n - 1}", ink.text
        # As given, since the resolved request spells out every default.
        settings = given_fields(board.given(job.number))
        seed = {} if request.seed is None else {"seed": request.seed}
        yield "settings", _listed(settings | seed), ink.text
    if request.meta:
        yield "meta", _listed(dict(request.meta)), ink.text
    if request.origin:
        yield "from", request.origin, ink.text


def _listed(fields: dict[str, Any]) -> str:
    return (
        " ".join(f"{name}={msgspec.json.encode(value).decode()}" for name, value in fields.items())
        or "defaults"
    )


def abridged(text: str) -> str:
    if (extra := len(text) - MAX_SHOWN_CHARACTERS) <= 0:
        return text
    half = MAX_SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n\n… {counted(extra, 'character')} not shown …\n\n{text[-half:]}"
