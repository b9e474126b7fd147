"""The server's own copy of the tokenizer, so that it can check a request without troubling the engine."""

from collections.abc import Sequence

from msgspec.structs import replace

from treadle.checkpoint import Checkpoint
from treadle.decoding.grammar import Compiler
from treadle.decoding.text import BROKEN
from treadle.errors import RequestError
from treadle.events import Ready
from treadle.network.server.settings import MAX_COMPILE_S, Settings
from treadle.preparation import Preparer
from treadle.request import Request


class Model:
    def __init__(self, settings: Settings, ready: Ready):
        checkpoint = Checkpoint.open(settings.model, options=settings.options)
        cache_tokens = settings.options.cache_tokens or ready.pages * ready.page_tokens
        self.provenance = replace(ready.engine, model=settings.served_name)
        self.tokenizer = checkpoint.tokenizer
        self._preparer = Preparer(checkpoint, seed=0, cache_tokens=cache_tokens)
        self.capacity = min(ready.context_tokens, cache_tokens)
        self._vocabulary = self._preparer.vocabulary
        self._special = {token: name for name, token in self.tokenizer.special_ids.items()}

    def check(self, requests: Sequence[Request]) -> None:
        """Raises what the engine would, at no cost to the running jobs. Only the prompts may differ."""
        for request in requests:
            prepared = self._preparer.prepare(request)
        if prepared.constraint:
            compiler = Compiler(self._vocabulary)  # a new one, which has nothing cached
            compiler.compile(prepared.request)
            if compiler.last_compile_s > MAX_COMPILE_S:
                raise RequestError(
                    f"the constraint takes over {MAX_COMPILE_S} s to compile, which is too long"
                )

    def encode(self, request: Request, add_special_tokens: bool) -> list[int]:
        """Unlike a prompt, a plain text may be empty or longer than the context."""
        if request.messages is None:
            return self.tokenizer.encode(request.prompt or "", add_special_tokens)
        return self._preparer.prepare(replace(request, occurrence=0)).token_ids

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
