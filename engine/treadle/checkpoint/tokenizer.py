"""Text to token ids and back, with the same ids as transformers."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import msgspec
import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers, processors

from treadle.checkpoint.files import read_bytes, read_json, read_text, reading
from treadle.checkpoint.template import ChatTemplate
from treadle.checkpoint.tokenizer_config import Token, TokenizerConfig
from treadle.checkpoint.vocabularies import SPLITTINGS, byte_level_bpe, read_sentencepiece, space_decoder
from treadle.errors import RequestError, panics_as_errors

# In order of preference, each with all the files that it needs.
VOCABULARY_FILES = {
    "tokenizer.json": ("tokenizer.json",),
    "tokenizer.model": ("tokenizer.model",),
    "spiece.model": ("spiece.model",),
    "vocab.json": ("vocab.json", "merges.txt"),
}
# Where tokenizer_config.json names none, transformers goes by the family.
CLASS_OF_FAMILY = {
    **dict.fromkeys(("gpt2", "gptj", "opt", "gpt_bigcode"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
}
SPLITTING_OF_CLASS = {"GPT2Tokenizer": "gpt-2", "CodeGenTokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}


# Libraries make tables as long as the highest id. This is many times the largest vocabularies.
MOST_IDS = 1 << 22


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, config: TokenizerConfig, *, framed: bool):
        """A `framed` backend knows already which special tokens go around a text."""
        self._backend, self._named_tokens = backend, config.named_tokens
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = config.split_special_tokens
        self._follow_class(config)
        self._add_tokens(config)
        self.size: int = max(self._backend.get_vocab().values(), default=-1) + 1
        if not self.size:
            raise ValueError("it has no tokens")
        if self.size > MOST_IDS:
            raise ValueError(f"it has the token id {self.size - 1:,}")

        ids = {name: self._backend.token_to_id(token) for name, token in config.named_tokens.items()}
        self.bos_id: int | None = ids.get("bos_token")
        self.eos_id: int | None = ids.get("eos_token")
        if not framed:
            self._frame(
                self.bos_id if config.add_bos_token else None, self.eos_id if config.add_eos_token else None
            )
        self.decode(self.encode("a", add_special_tokens=False))  # some damage shows only in use
        self.template: ChatTemplate | None = None
        if config.chat_template:
            self.use_template(config.chat_template)

    @classmethod
    def read(cls, path: Path, family: str) -> Self:
        """`path` is one of VOCABULARY_FILES."""
        read_config = partial(
            TokenizerConfig.read, path.parent, default_class=CLASS_OF_FAMILY.get(family, "")
        )
        with reading(path, Exception):  # the libraries raise no narrower class
            if path.name == "tokenizer.json":
                serialised = read_bytes(path).removeprefix(BOM_UTF8)
                backend = tokenizers.Tokenizer.from_buffer(serialised)
                return cls(backend, read_config(byte_level=b'"ByteLevel"' in serialised), framed=True)
            if path.suffix == ".model":
                config = read_config(
                    byte_level=False, default_class=CLASS_OF_FAMILY.get(family, "LlamaTokenizer")
                )
                return cls(read_sentencepiece(path), config, framed=False)
            config = read_config(byte_level=True)
            if config.tokenizer_class not in SPLITTING_OF_CLASS:
                raise ValueError(f"tokenizer_class {config.tokenizer_class!r} needs a tokenizer.json")
            lines = read_text(path.with_name("merges.txt")).split("\n")
            merges = [
                line.strip(" ") for line in lines if line.strip(" ") and not line.startswith("#version")
            ]
            if not merges:
                raise ValueError("merges.txt, beside it, has no merges")
            splitting = SPLITTINGS[SPLITTING_OF_CLASS[config.tokenizer_class]]
            return cls(byte_level_bpe(read_json(path), merges, splitting), config, framed=False)

    def use_template(self, source: str) -> None:
        self.template = ChatTemplate(source, self._named_tokens)

    def turn_end_id(self) -> int | None:
        """The special token that the template puts right after a reply, if any."""
        after = self.template.after_reply() if self.template else ""
        return next((token for text, token in self.special_ids.items() if after.startswith(text)), None)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL and works out no offsets.
        with _failing("encode the text"):
            [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        try:
            text: str = self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
        except BaseException:  # entering this first would take three times as long as the call
            with _failing("decode the tokens"):
                raise
        return text

    def serialised(self) -> str:
        text: str = self._backend.to_str()
        return text

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        return bool(self._backend.get_vocab() == other._backend.get_vocab())

    @cached_property
    def special_ids(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items() if token.special}

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self._backend.get_vocab()), default=0)

    def _follow_class(self, config: TokenizerConfig) -> None:
        """For these classes transformers keeps the file's vocabulary but splits text by rules of its own."""
        backend = self._backend
        if config.tokenizer_class == "GPT2Tokenizer":
            backend.normalizer = None
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.add_prefix_space))
            backend.decoder = decoders.ByteLevel()
        elif config.tokenizer_class == "LlamaTokenizer":
            prefixed = config.add_prefix_space is not False
            scheme = "never" if not prefixed else "always" if config.legacy else "first"
            backend.normalizer = None
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
            backend.decoder = space_decoder(prefixed=prefixed)

    def _frame(self, first: int | None, last: int | None) -> None:
        ends = {name: token for name, token in (("first", first), ("last", last)) if token is not None}
        self._backend.post_processor = processors.TemplateProcessing(
            single=[part for part in ("first", "$A", "last") if part in {*ends, "$A"}],
            special_tokens=list(ends.items()),
        )

    def _add_tokens(self, config: TokenizerConfig) -> None:
        self._add(config.added_tokens)
        added = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        self._add([token for token in config.special_tokens if token.content not in added])

    def _add(self, tokens: list[Token]) -> None:
        self._backend.add_tokens([AddedToken(**msgspec.structs.asdict(token)) for token in tokens])


@contextmanager
def _failing(task: str) -> Iterator[None]:
    try:
        with panics_as_errors():
            yield
    except Exception as error:  # the library raises no narrower class
        raise RequestError(f"the tokenizer cannot {task}: {error}") from None
