"""A GGUF's tokenizer and chat template."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from treadle.checkpoint.files import checked, reading
from treadle.checkpoint.tokenizer import Tokenizer
from treadle.checkpoint.tokenizer_config import TokenizerConfig
from treadle.checkpoint.vocabularies import SPLITTINGS, Kind, Pieces, byte_level_bpe, sentencepiece_bpe
from treadle.errors import CheckpointError

PREFIX = "tokenizer.ggml."
# llama.cpp ends a reply at these whatever the metadata says, so files often do not say.
TURN_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
)


class _Fields(Struct):
    model: str
    tokens: list[str]
    pre: str = "default"
    scores: list[float] = []
    token_type: list[int] = []
    merges: list[str] = []
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None


def read_tokenizer(path: Path, metadata: Mapping[str, Any]) -> tuple[Tokenizer, list[int]]:
    """With the ids that end a reply."""
    own = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
    fields = checked(own, _Fields, f"{path}: tokenizer.ggml")
    tokens, count = fields.tokens, len(fields.tokens)
    pieces = Pieces(tokens, fields.scores or [0.0] * count, fields.token_type or [Kind.NORMAL] * count)
    if not count == len(pieces.scores) == len(pieces.kinds):
        raise CheckpointError(f"{path}: its tokens, their scores and their types differ in number")
    if fields.model not in {"llama", "gpt2"}:
        raise CheckpointError(f"{path}: tokenizer {fields.model!r} is not supported; supported: llama, gpt2")
    if fields.model == "gpt2" and fields.pre not in SPLITTINGS:
        raise CheckpointError(
            f"{path}: pre-tokenizer {fields.pre!r} is not supported; supported: {', '.join(SPLITTINGS)}"
        )

    named = {
        "bos_token": fields.bos_token_id,
        "eos_token": fields.eos_token_id,
        "unk_token": fields.unknown_token_id,
        "pad_token": fields.padding_token_id,
    }
    usually_has_bos = fields.model == "llama" or fields.pre in {"llama-bpe", "llama3", "tekken"}
    settings = {
        name: tokens[token] for name, token in named.items() if token is not None and 0 <= token < count
    }
    framing = {
        "add_bos_token": usually_has_bos if fields.add_bos_token is None else fields.add_bos_token,
        "add_eos_token": fields.add_eos_token,
        "chat_template": metadata.get("tokenizer.chat_template"),
    }
    with reading(path, Exception):  # the library raises no narrower class
        if fields.model == "llama":
            backend = sentencepiece_bpe(pieces, prefixed=fields.add_space_prefix)
        else:
            backend = byte_level_bpe(pieces.ids(), fields.merges, SPLITTINGS[fields.pre])
            pieces.add_whole_tokens(backend)
        tokenizer = Tokenizer(backend, TokenizerConfig(settings | framing, path), framed=False)
    ends = [fields.eot_token_id, fields.eom_token_id, *map(tokenizer.special_ids.get, TURN_ENDS)]
    return tokenizer, [token for token in ends if token is not None]
