"""A model's tokens as text and as bytes, and sets of them as masks."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
import xxhash
from numpy.typing import NDArray

from treadle.checkpoint import Checkpoint
from treadle.decoding.text import BROKEN, Pieces
from treadle.errors import RequestError, panics_as_errors

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Masks = NDArray[np.int32]  # [rows, words], as in `Steering`
# Where a constraint allows all tokens of one of these shapes, they need not be tried one by one.
WORD_SLICES = ("[a-z]+", " [a-z]+", "[a-z ]+", "[a-zA-Z ]+")
# A server and its engine each have a vocabulary, and the first to need the tables builds them for both.
_IN_USE: WeakValueDictionary[tuple[int, ...], "_Tables"] = WeakValueDictionary()


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint):
        self._tokenizer = checkpoint.tokenizer
        self.eos_ids = checkpoint.eos_ids
        self.size = checkpoint.real_tokens
        self.pieces = Pieces(checkpoint.tokenizer)

    @property
    def for_grammars(self) -> "LLTokenizer":
        return self._tables.tokenizer

    @cached_property
    def _tables(self) -> "_Tables":
        serialised = self._tokenizer.serialised()
        eos_ids = sorted(token for token in self.eos_ids if token < self.size)
        key = xxhash.xxh3_128_intdigest(serialised.encode()), self.size, *eos_ids
        return _IN_USE.get(key) or _IN_USE.setdefault(key, _Tables(serialised, self.size, eos_ids))

    @cached_property
    def mask_words(self) -> int:
        return -(-self.for_grammars.vocab_size // 32)

    def open_masks(self, rows: int) -> Masks:
        return np.full((rows, self.mask_words), -1, np.int32)

    def can_heal(self, token: int) -> bool:
        """A special token, or a part of a character, is the start of no other token."""
        return bool(self.pieces[token]) and BROKEN not in self.pieces[token]

    def extensions(self, token: int) -> list[int]:
        """The tokens whose text starts with this one's."""
        start, spellings = self.for_grammars.decode_bytes([token]), self._spellings
        following = (spellings[place] for place in range(bisect_left(spellings, (start,)), len(spellings)))
        return [other for _, other in takewhile(lambda entry: entry[0].startswith(start), following)]

    @cached_property
    def _spellings(self) -> list[tuple[bytes, int]]:
        tokens = set(range(self.size)).difference(self._tokenizer.special_ids.values())
        return sorted((self.for_grammars.decode_bytes([token]), token) for token in tokens)


class _Tables:
    """llguidance's view of a tokenizer, which is slow to build."""

    def __init__(self, serialised: str, size: int, eos_ids: list[int]):
        from llguidance import LLTokenizer, TokenizerWrapper  # few runs need it

        slices, ends = [*LLTokenizer.general_slices(), *WORD_SLICES], eos_ids or None
        try:
            with panics_as_errors():
                own = LLTokenizer(serialised, eos_token=ends, slices=[])
                if own.vocab_size < size:  # it counts the tokens, and masks would be too short
                    raise ValueError("some ids have no token")
                self.tokenizer = LLTokenizer(TokenizerWrapper(_Literal(own)), eos_token=ends, slices=slices)
        except ValueError as error:
            raise RequestError(
                f"constraints and `token_healing` cannot use this tokenizer: {error}"
            ) from None


class _Literal:
    """Tokenises the text that a grammar forces, which no normaliser or special token may stand in for."""

    bos_token_id = None

    def __init__(self, own: "LLTokenizer"):
        self._own, self.eos_token_id = own, own.eos_token
        self.tokens = [own.decode_bytes([token]) for token in range(own.vocab_size)]
        self.special_token_ids = list(filter(own.is_special_token, range(own.vocab_size)))

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._own.tokenize_bytes(text)
        if self._own.decode_bytes(tokens) == text and not any(map(self._own.is_special_token, tokens)):
            return tokens
        return self._own.greedy_tokenize(text.decode())


def allows(mask: Masks, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def set_allowed(mask: Masks, tokens: Iterable[int], allowed: bool) -> None:
    bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
    bits[list(tokens)] = allowed
    mask[:] = np.packbits(bits, bitorder="little").view(np.int32)
