"""The server's own copy of the tokenizer, so that it can check a request without troubling the engine."""

from collections.abc import Sequence

from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.decoding.text import BROKEN
from treadle.errors import RequestError
from treadle.events import Ready
from treadle.network.server.settings import Settings
from treadle.preparation import Preparer
from treadle.request import Request


class Model:
    def __init__(self, settings: Settings, ready: Ready):
        checkpoint = Checkpoint.open(settings.model, options=settings.options)
        cache_tokens = settings.options.cache_tokens or ready.pages * ready.page_tokens
        self.provenance = replace(ready.engine, model=settings.served_name)
        self.tokenizer = checkpoint.tokenizer
        self.preparer = Preparer(checkpoint, seed=0, cache_tokens=cache_tokens)
        self.capacity = min(ready.context_tokens, cache_tokens)
        self._vocabulary = self.preparer.vocabulary
        self._special = {token: name for name, token in self.tokenizer.special_ids.items()}

    def encode(self, request: Request, add_special_tokens: bool) -> list[int]:
        """Unlike a prompt, a plain text may be empty or longer than the context."""
        if request.messages is None:
            return self.tokenizer.encode(request.prompt or "", add_special_tokens)
        return self.preparer.prepare(replace(request, occurrence=0)).token_ids

    def decode(self, tokens: Sequence[int]) -> str:
        if tokens and max(tokens) >= self._vocabulary.size:
            raise RequestError(f"a token id is out of range: the model has {self._vocabulary.size} tokens")
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def spelling(self, token: int) -> tuple[str, bytes]:
        """A token's text and bytes. A part of a character is written as OpenAI writes it."""
        text = self._special.get(token) or self._vocabulary.pieces[token]
        if BROKEN not in text:
            return text, text.encode()
        data = self._vocabulary.for_grammars.decode_bytes([token])
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data
