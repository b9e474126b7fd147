"""Tokenizers for checkpoints that have no tokenizer.json."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from importlib import import_module
from pathlib import Path

import tokenizers
from msgspec import Struct
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from treadle.checkpoint.files import read_bytes

SPACE = "▁"
LONGEST_MERGED_PIECE = 256


class Kind(IntEnum):
    """As both SentencePiece and GGUF number them."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


class Pieces(Struct, frozen=True):
    texts: Sequence[str]
    scores: Sequence[float]
    kinds: Sequence[int]

    def ids(self) -> dict[str, int]:
        return {text: token for token, text in reversed(list(enumerate(self.texts)))}

    def of_kind(self, *kinds: Kind) -> list[str]:
        return [text for text, kind in zip(self.texts, self.kinds, strict=True) if kind in kinds]

    def add_whole_tokens(self, backend: tokenizers.Tokenizer) -> None:
        """These are found in a text before it is split."""
        for special, kinds in (True, (Kind.UNKNOWN, Kind.CONTROL)), (False, (Kind.USER_DEFINED,)):
            backend.add_tokens(
                [AddedToken(text, normalized=False, special=special) for text in self.of_kind(*kinds)]
            )


class Splitting(Struct, frozen=True):
    """How byte-level BPE cuts a text into words before it merges."""

    patterns: tuple[str, ...]
    composes: bool = False  # to Unicode's NFC
    keeps_known_words: bool = False  # a word that is a token is not built by merges


def _words(digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BY_NAMES = {
    ("gpt-2", "phi-2"): Splitting((_GPT2,)),
    ("mpt", "olmo"): Splitting((_GPT2,), composes=True),
    ("smollm", "starcoder", "refact"): Splitting((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3"): Splitting((_words(r"\p{N}{1,3}"),), keeps_known_words=True),
    ("dbrx", "smaug-bpe", "glm4", "chatglm-bpe"): Splitting((_words(r"\p{N}{1,3}"),)),
    ("qwen2", "deepseek-r1-qwen"): Splitting((_words(r"\p{N}"),), composes=True),
    ("stablelm2",): Splitting((_words(r"\p{N}"),)),
    ("tekken",): Splitting((_TEKKEN,), keeps_known_words=True),
    ("falcon",): Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    ("bloom",): Splitting((r" ?[^(\s|.,!?…。，、।۔،)]+",)),
    ("deepseek-coder",): Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}")),
}
# Under GGUF's names for them.
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names}


def byte_level_bpe(
    ids: Mapping[str, int], merges: Iterable[str], splitting: Splitting
) -> tokenizers.Tokenizer:
    """Each merge is two tokens with a space between them."""
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    for left, right in pairs:
        if not (left in ids and right in ids and left + right in ids):
            raise ValueError(f"the merge of {left!r} and {right!r} is not in the vocabulary")
    backend = tokenizers.Tokenizer(models.BPE(dict(ids), pairs, ignore_merges=splitting.keeps_known_words))
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def sentencepiece_bpe(pieces: Pieces, *, prefixed: bool) -> tokenizers.Tokenizer:
    unknown = next(iter(pieces.of_kind(Kind.UNKNOWN)), None)
    model = models.BPE(pieces.ids(), _merges(pieces), unk_token=unknown, fuse_unk=True, byte_fallback=True)
    return _with_spaces(model, pieces, [], prefixed=prefixed)


def read_sentencepiece(path: Path) -> tokenizers.Tokenizer:
    schema = import_module("sentencepiece.sentencepiece_model_pb2")  # few checkpoints need it
    proto = schema.ModelProto.FromString(read_bytes(path))
    if not (proto.pieces and proto.HasField("normalizer_spec")):
        raise ValueError("it is no complete SentencePiece model")
    pieces = Pieces(*zip(*((each.piece, each.score, each.type) for each in proto.pieces), strict=True))
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type == schema.TrainerSpec.BPE:
        model = sentencepiece_bpe(pieces, prefixed=False).model
    elif trainer.model_type == schema.TrainerSpec.UNIGRAM:
        scored = list(zip(pieces.texts, pieces.scores, strict=True))
        model = models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    else:
        raise ValueError("only BPE and unigram SentencePiece models are supported")
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    return _with_spaces(model, pieces, steps, prefixed=spec.add_dummy_prefix)


def space_decoder(*, prefixed: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefixed else steps)


def _with_spaces(
    model: models.Model, pieces: Pieces, steps: list[normalizers.Normalizer], *, prefixed: bool
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    prefix = [normalizers.Prepend(SPACE)] if prefixed else []
    backend.normalizer = normalizers.Sequence([*steps, *prefix, normalizers.Replace(" ", SPACE)])
    backend.decoder = space_decoder(prefixed=prefixed)
    pieces.add_whole_tokens(backend)
    return backend


def _merges(pieces: Pieces) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scored piece, and of equals the leftmost."""
    ids, known = pieces.ids(), set(pieces.of_kind(Kind.NORMAL, Kind.USER_DEFINED))
    unscored = len(set(pieces.scores)) == 1  # then the ids are in the order of merging
    ranked = [
        (ids[text] if unscored else -pieces.scores[ids[text]], -cut, -len(text), text[:cut], text[cut:])
        for text in known
        for cut in range(1, len(text) if len(text) <= LONGEST_MERGED_PIECE else 0)
        if text[:cut] in known and text[cut:] in known
    ]
    return [(left, right) for *_, left, right in sorted(ranked)]
