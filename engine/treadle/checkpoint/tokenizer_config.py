"""What tokenizer_config.json and the files around it add to a vocabulary."""

from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from treadle.checkpoint.files import checked, read_json, read_text, reading

TOKENIZER_CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)

SPECIAL_TOKENS_OF_CLASS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GemmaTokenizer": {
        "bos_token": "<bos>",
        "eos_token": "<eos>",
        "unk_token": "<unk>",
        "pad_token": "<pad>",
    },
}
CLASSES_WITH_BOS = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")


class Token(Struct):
    """The keywords of `tokenizers.AddedToken`."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True


class _NamedTemplate(Struct):
    name: str
    template: str


class _Fields(Struct):
    tokenizer_class: str | None = None
    add_prefix_space: bool | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    legacy: bool | None = None
    split_special_tokens: bool = False
    added_tokens_decoder: dict[str, Token] | None = None
    additional_special_tokens: list[str | Token] | None = None
    extra_special_tokens: list[str | Token] | dict[str, str | Token] | None = None
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


class TokenizerConfig:
    def __init__(self, settings: dict[str, Any], path: Path, added_ids: dict[str, int] | None = None):
        fields = checked(settings, _Fields, path)
        self.tokenizer_class = (fields.tokenizer_class or "").removesuffix("Fast")
        usually_has_bos = self.tokenizer_class in CLASSES_WITH_BOS
        self.add_bos_token = usually_has_bos if fields.add_bos_token is None else fields.add_bos_token
        self.add_eos_token = bool(fields.add_eos_token)
        self.add_prefix_space = fields.add_prefix_space
        self.legacy = bool(fields.legacy)
        self.split_special_tokens = fields.split_special_tokens
        self.chat_template = _default_template(fields)

        extra = fields.extra_special_tokens or fields.additional_special_tokens or []
        named = _named_tokens(SPECIAL_TOKENS_OF_CLASS.get(self.tokenizer_class, {}) | settings, path)
        if isinstance(extra, dict):
            named, extra = named | extra, []
        self.named_tokens = {name: _token(token).content for name, token in named.items()}
        self.special_tokens = [_token(token) for token in (*named.values(), *extra)]
        self.added_tokens = self._older_added_tokens(added_ids) if added_ids else _by_id(fields, path)

    @classmethod
    def read(cls, folder: Path, *, default_class: str, byte_level: bool) -> Self:
        path, added_path = folder / "tokenizer_config.json", folder / "added_tokens.json"
        settings, added_ids = read_json(path, optional=True), None
        if "added_tokens_decoder" not in settings:  # the older layout
            settings |= read_json(folder / "special_tokens_map.json", optional=True)
            added_ids = checked(read_json(added_path, optional=True), dict[str, int], added_path)
        settings["tokenizer_class"] = settings.get("tokenizer_class") or default_class
        if byte_level and str(settings["tokenizer_class"]).startswith("LlamaTokenizer"):
            settings["tokenizer_class"] = ""  # mislabelled, as DeepSeek's are
        if (template := folder / "chat_template.jinja").exists():
            settings["chat_template"] = read_text(template)
        return cls(settings, path, added_ids)

    def _older_added_tokens(self, ids: dict[str, int]) -> list[Token]:
        special = {token.content for token in self.special_tokens}
        return [
            Token(content, normalized=content not in special, special=content in special)
            for content in sorted(ids, key=ids.__getitem__)
        ]


def _by_id(fields: _Fields, path: Path) -> list[Token]:
    tokens = fields.added_tokens_decoder or {}
    with reading(path):
        return [tokens[token_id] for token_id in sorted(tokens, key=int)]


def _named_tokens(settings: dict[str, Any], path: Path) -> dict[str, str | Token]:
    return {
        name: value if isinstance(value, str) else checked(value, Token, path)
        for name, value in settings.items()
        if name.endswith("_token") and value and isinstance(value, str | dict)
    }


def _token(token: str | Token) -> Token:
    return Token(token) if isinstance(token, str) else token


def _default_template(fields: _Fields) -> str | None:
    templates = fields.chat_template
    if isinstance(templates, list):
        templates = {entry.name: entry.template for entry in templates}
    return templates.get("default") if isinstance(templates, dict) else templates
