"""Text to token ids and back, with the same ids as transformers."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import msgspec
import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from treadle.checkpoint.files import reading
from treadle.checkpoint.template import ChatTemplate
from treadle.checkpoint.tokenizer_config import Token, TokenizerConfig
from treadle.errors import CheckpointError


class Tokenizer:
    def __init__(self, folder: Path):
        path = folder / "tokenizer.json"
        if not path.exists():
            raise CheckpointError(f"{path} is missing, and no other tokenizer format is supported")
        with reading(path, Exception):  # the library raises no narrower class
            serialised = path.read_bytes()
            self._backend = tokenizers.Tokenizer.from_buffer(serialised)
        config = TokenizerConfig(folder, byte_level=b'"ByteLevel"' in serialised)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = config.split_special_tokens
        self._follow_class(config)
        self._add_tokens(config)

        ids = {name: self._backend.token_to_id(token) for name, token in config.named_tokens.items()}
        self.bos_id: int | None = ids.get("bos_token")
        self.eos_id: int | None = ids.get("eos_token")
        self.template = (
            ChatTemplate(config.chat_template, config.named_tokens) if config.chat_template else None
        )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL and works out no offsets.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
        return text

    def serialised(self) -> str:
        text: str = self._backend.to_str()
        return text

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        return bool(self._backend.get_vocab() == other._backend.get_vocab())

    @cached_property
    def size(self) -> int:
        """The highest id + 1."""
        highest: int = max(self._backend.get_vocab().values(), default=-1)
        return highest + 1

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
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
            backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixed))])

    def _add_tokens(self, config: TokenizerConfig) -> None:
        self._add(config.added_tokens)
        added = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        self._add([token for token in config.special_tokens if token.content not in added])

    def _add(self, tokens: list[Token]) -> None:
        self._backend.add_tokens([AddedToken(**msgspec.structs.asdict(token)) for token in tokens])
