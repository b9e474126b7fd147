"""Chat templates, rendered as transformers renders them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from treadle.errors import RequestError


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]):
        self._source = source
        self._variables = {**special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation, ending where the assistant is to speak."""
        try:
            return self._compiled.render(self._variables, messages=messages)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template failed: {error}") from None

    @cached_property
    def _compiled(self) -> Template:
        # Compiled on first use, so that a model with a broken template still completes raw prompts.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        return environment.from_string(self._source)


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


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
