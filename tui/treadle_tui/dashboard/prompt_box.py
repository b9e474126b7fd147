"""The box in which prompts are typed."""

from collections import deque
from collections.abc import Callable

from rich.text import Text
from textual import events
from textual.widgets import TextArea

from treadle_tui.text import UNPRINTABLE, visible

PROMPTS_REMEMBERED = 200
NEW_LINE_KEYS = {"ctrl+j", "shift+enter", "alt+enter"}


class PromptBox(TextArea):
    """`keys` are handled here, so that each acts only after the text typed before it has arrived."""

    def __init__(self, keys: dict[str, Callable[[], object]]):
        super().__init__(highlight_cursor_line=False, placeholder="Ask anything")
        self.cursor_blink = False  # which would repaint it twice a second
        self._keys = keys
        self._sent: deque[str] = deque(maxlen=PROMPTS_REMEMBERED)  # the latest first
        self._recalled = -1
        self._unsent = ""

    def put(self, text: str) -> None:
        self.text = text
        self.move_cursor(self.document.end)

    def note_sent(self) -> None:
        if not self._sent or self._sent[0] != self.text:
            self._sent.appendleft(self.text)
        self._recalled = -1
        self.put("")

    def get_line(self, line_index: int) -> Text:
        """A mark takes the place of each character that a terminal would obey, one for one."""

        def mark(character: str) -> str:
            return shown if len(shown := visible(character, keep="\t")) == 1 else "\N{REPLACEMENT CHARACTER}"

        line = super().get_line(line_index)
        line.plain = UNPRINTABLE.sub(lambda match: mark(match[0]), self.document.get_line(line_index))
        return line

    async def _on_key(self, event: events.Key) -> None:
        row = self.wrapped_document.location_to_offset(self.cursor_location).y
        if event.key in self._keys:
            self._keys[event.key]()
        elif event.key in NEW_LINE_KEYS:
            self.replace("\n", *self.selection, maintain_selection_offset=False)
        elif event.key == "up" and row == 0:
            self._recall(1)
        elif event.key == "down" and row == self.wrapped_document.height - 1:
            self._recall(-1)
        else:
            return
        event.stop()
        event.prevent_default()

    def _recall(self, back: int) -> None:
        if -1 <= (wanted := self._recalled + back) < len(self._sent):
            if self._recalled < 0:
                self._unsent = self.text
            self._recalled = wanted
            self.put(self._unsent if wanted < 0 else self._sent[wanted])
