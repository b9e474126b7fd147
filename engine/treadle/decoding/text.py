"""Tokens to text, one at a time: whole characters only, and nothing from a stop string on."""

from collections.abc import Iterable, Sequence

from treadle.checkpoint import Tokenizer

BROKEN = "\N{REPLACEMENT CHARACTER}"


class Pieces(dict[int, str]):
    """Each token's text in the middle of a text, where decoders keep a leading space. Filled in on demand."""

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(tokenizer.decode(self._anchor))

    def __missing__(self, token: int) -> str:
        self[token] = piece = self.decode([token])
        return piece

    def spelling(self, token: int) -> str:
        """A special token has no text in an answer, and is shown by its name."""
        return self[token] or self._tokenizer.decode([token], skip_special_tokens=False)

    def decode(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode([*self._anchor, *tokens])[self._anchor_length :]


class TextStream:
    __slots__ = (
        "_held",
        "_pieces",
        "_skipped",
        "_stops",
        "_unfinished",
        "_unfinished_shown",
        "new",
        "stopped",
    )

    def __init__(self, pieces: Pieces, stops: Sequence[str], skipped: int = 0):
        """The first `skipped` characters belong to the prompt."""
        self._pieces = pieces
        self._stops = stops
        self._skipped = skipped
        self._unfinished: tuple[int, ...] = ()  # tokens whose text ends inside a character
        self._unfinished_shown = 0  # the whole characters before it
        self._held = ""  # the possible start of a stop string
        self.new = ""  # the characters that the last token completed
        self.stopped = False

    @property
    def inside_a_character(self) -> bool:
        return bool(self._unfinished)

    def copy(self) -> "TextStream":
        twin = TextStream(self._pieces, self._stops, self._skipped)
        twin._unfinished, twin._unfinished_shown = self._unfinished, self._unfinished_shown
        twin._held = self._held
        return twin

    def push(self, token: int, may_stop: bool) -> str:
        """The text that this token lets out."""
        text = self._pieces[token]
        if self._unfinished or BROKEN in text:
            text = self._whole_characters(token)
        if self._skipped:
            text, self._skipped = text[self._skipped :], max(self._skipped - len(text), 0)
        self.new = text
        return self._before_stops(text, may_stop) if self._stops else text

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        if self.stopped:
            return ""
        if not self._unfinished:
            return self._held
        return self._held + self._pieces.decode(self._unfinished)[self._unfinished_shown :]

    def _whole_characters(self, token: int) -> str:
        self._unfinished += (token,)
        text = self._pieces.decode(self._unfinished)
        whole, shown = text.rstrip(BROKEN), self._unfinished_shown
        if whole and whole == text:
            self._unfinished, self._unfinished_shown = (), 0
        else:
            self._unfinished_shown = max(len(whole), shown)
        return whole[shown:]

    def _before_stops(self, new: str, may_stop: bool) -> str:
        text, seen = self._held + new, len(self._held)
        if may_stop:
            # Only a stop that ends in the new text counts: an earlier one came before `min_new_tokens`.
            starts = [text.find(stop, max(seen - len(stop) + 1, 0)) for stop in self._stops]
            if found := [start for start in starts if start >= 0]:
                self.stopped = True
                return text[: min(found)]
        end = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[end:]
        return text[:end]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that `stop` could continue begins."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
