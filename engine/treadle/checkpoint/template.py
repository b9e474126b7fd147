"""Chat templates, rendered as transformers renders them."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import xxhash
from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from treadle.checkpoint.files import read_json, read_text
from treadle.errors import CheckpointError, OptionError, RequestError

NAMED_TEMPLATES = Path(__file__).with_name("templates")
CLOCK = "strftime_now"  # a function to templates, and an ISO time among a request's variables


def template_names() -> list[str]:
    return sorted(path.stem for path in NAMED_TEMPLATES.glob("*.jinja"))


def named_template(name: str) -> str:
    """The source of a common format, of a Jinja file, or of a tokenizer_config.json's template."""
    path = NAMED_TEMPLATES / f"{name}.jinja" if name in template_names() else Path(os.path.expanduser(name))  # noqa: PTH111 (it never raises)
    if not os.path.isfile(path):  # noqa: PTH113
        raise OptionError(
            f"`chat_template` {name!r} is neither a file nor one of {', '.join(template_names())}"
        )
    try:
        source = read_json(path).get("chat_template") if path.suffix.lower() == ".json" else read_text(path)
        if not isinstance(source, str) or "messages" not in source:
            raise OptionError(f"{path} holds no chat template that reads `messages`")
        _environment().from_string(source)
    except CheckpointError as error:
        raise OptionError(str(error)) from None
    except TemplateSyntaxError as error:
        raise OptionError(f"{path}:{error.lineno}: {error.message}") from None
    return source


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]):
        self._source = source
        self.content_hash = xxhash.xxh3_64_hexdigest(source.encode(errors="replace"))
        self._variables = {**special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}

    def pinned(self, variables: Mapping[str, Any] | None) -> dict[str, Any]:
        """With the present time, if the template reads it, so that they give the same text on any day."""
        now = {CLOCK: datetime.now().isoformat(timespec="seconds")} if CLOCK in self._source else {}
        return now | dict(variables or {})

    def render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> str:
        """The conversation, ending where the assistant is to speak."""
        try:
            given = {**self._variables, **self.pinned(variables), "messages": messages}
            if CLOCK in given:
                given[CLOCK] = datetime.fromisoformat(given[CLOCK]).strftime
            return self._compiled.render(given)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template failed: {error}") from None

    def after_reply(self) -> str:
        reply = "A reply."
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
        try:
            return self.render(chat, {"add_generation_prompt": False}).partition(reply)[2].lstrip()
        except RequestError:  # it may want variables, which only a request gives
            return ""

    @cached_property
    def _compiled(self) -> Template:
        # Compiled on first use, so that a model with a broken template still completes raw prompts.
        return _environment().from_string(self._source)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
