"""The help screen."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from treadle_tui.dashboard.actions import GROUPS

TERMS = {
    "stage": "what the job is doing, and then why it ended",
    "prefill": "the prompt's tokens; purple ones came from the cache",
    "draft, drafts": "the share of drafted tokens that were accepted",
    "ttft": "time to the first token, the queue included",
    "output": "the end of the text, or why the job waits",
    "held, reusable": "cached tokens in use, and those kept for a next prompt",
    "hits": "the share of prompt tokens found in the cache",
}
TWO_COLUMNS_FROM = 150
COLUMN_CELLS = 72


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,f1,enter,q", "dismiss")]

    def compose(self) -> ComposeResult:
        lines = []
        for name, actions in GROUPS.items():
            lines += _section(name, [(each.label, each.text) for each in actions], "bold $accent")
        lines += _section("terms", list(TERMS.items()), "$primary")
        with VerticalScroll() as frame:
            frame.border_title = "help"
            frame.border_subtitle = "↑ ↓ scroll, esc closes"
            if self.app.size.width >= TWO_COLUMNS_FROM:
                frame.styles.width = 2 * COLUMN_CELLS + 6
                half = lines.index(Content(), len(lines) // 2) + 1
                right = lines[half:] + [Content()] * half
                lines = [
                    a.extend_right(COLUMN_CELLS - len(a)) + b
                    for a, b in zip(lines[:half], right, strict=False)
                ]
            yield Static(Content("\n").join(lines))

    def on_click(self) -> None:
        self.dismiss()


def _section(name: str, entries: list[tuple[str, str]], style: str) -> list[Content]:
    rows = [Content.assemble((f"{label:<16}", style), text) for label, text in entries]
    return [Content.styled(name, "bold $secondary"), *rows, Content()]
