"""What tokenizer_config.json and the files around it add to tokenizer.json."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from treadle.checkpoint.files import checked, read_json, reading

TOKENIZER_CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)

SPECIAL_TOKENS_OF_CLASS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}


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
    legacy: bool | None = None
    split_special_tokens: bool = False
    added_tokens_decoder: dict[str, Token] | None = None
    additional_special_tokens: list[str | Token] | None = None
    extra_special_tokens: list[str | Token] | dict[str, str | Token] | None = None
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


class TokenizerConfig:
    def __init__(self, folder: Path, byte_level: bool):
        path = folder / "tokenizer_config.json"
        settings = read_json(path, optional=True)
        older_layout = "added_tokens_decoder" not in settings
        if older_layout:
            settings |= read_json(folder / "special_tokens_map.json", optional=True)
        fields = checked(settings, _Fields, path)

        self.tokenizer_class = (fields.tokenizer_class or "").removesuffix("Fast")
        if self.tokenizer_class == "LlamaTokenizer" and byte_level:  # mislabelled, as DeepSeek's are
            self.tokenizer_class = ""
        self.add_prefix_space = fields.add_prefix_space
        self.legacy = bool(fields.legacy)
        self.split_special_tokens = fields.split_special_tokens
        self.chat_template = _default_template(folder, fields)

        extra = fields.extra_special_tokens or fields.additional_special_tokens or []
        named = _named_tokens(SPECIAL_TOKENS_OF_CLASS.get(self.tokenizer_class, {}) | settings, path)
        if isinstance(extra, dict):
            named, extra = named | extra, []
        self.named_tokens = {name: _token(token).content for name, token in named.items()}
        self.special_tokens = [_token(token) for token in (*named.values(), *extra)]
        self.added_tokens = self._older_added_tokens(folder) if older_layout else _by_id(fields, path)

    def _older_added_tokens(self, folder: Path) -> list[Token]:
        path = folder / "added_tokens.json"
        ids = checked(read_json(path, optional=True), dict[str, int], path)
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


def _default_template(folder: Path, fields: _Fields) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        with reading(path):
            return path.read_text(encoding="utf-8")
    templates = fields.chat_template
    if isinstance(templates, list):
        templates = {entry.name: entry.template for entry in templates}
    return templates.get("default") if isinstance(templates, dict) else templates
