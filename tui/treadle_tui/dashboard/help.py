"""The help screen."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

KEYS = {
    "↑ ↓  k j": "move; or click a row, or turn the wheel",
    "PgUp PgDn  g G": "move by a page; go to the first or last job",
    "enter": "open the job's details; esc goes back",
    "← →  h l  tab": "in details: another job; the next pane",
    "f": "keep the running jobs in view, or stop following",
    "/": "filter by a stage or any text; ! negates, esc clears",
    "s  r": "sort by the next column; reverse the order",
    "v": "show or hide the charts of latency and cache",
    "p": "pause the job, or resume it; the others go on",
    "x": "cancel the job; its text so far is kept",
    "q  ctrl+c": "quit; the same command resumes the run",
}
TERMS = {
    "stage": "what the job is doing, and then why it ended",
    "prefill": "the prompt's tokens; purple ones came from the cache",
    "draft, drafts": "the share of drafted tokens that were accepted",
    "ttft": "time to the first token, the queue included",
    "output": "the end of the text, or why the job waits",
    "held, reusable": "cached tokens in use, and those kept for a next prompt",
    "hits": "the share of prompt tokens found in the cache",
}


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,f1,enter,q", "dismiss")]

    def compose(self) -> ComposeResult:
        with VerticalScroll() as frame:
            frame.border_title = "help"
            frame.border_subtitle = "esc closes"
            yield Static(_table(KEYS, "bold $accent"))
            yield Static(_table(TERMS, "$primary"))

    def on_click(self) -> None:
        self.dismiss()


def _table(entries: dict[str, str], style: str) -> Content:
    return Content("\n").join(
        Content.assemble((f"{name:<16}", style), text) for name, text in entries.items()
    )
