"""A request as turns, and the prompt that follows its answer."""

from collections.abc import Mapping
from typing import Any

from treadle.request import Request


def messages_of(request: Request) -> list[Mapping[str, Any]]:
    return list(request.messages or [turn("user", request.prompt or "")])


def follow_up(earlier: Request, answer: str, text: str) -> dict[str, Any]:
    """The prompt's fields for a reply. Raw text goes on as raw text."""
    if earlier.raw and earlier.prompt is not None:
        return {"prompt": earlier.prompt + answer + text, "raw": True}
    return {
        "prompt": None,
        "messages": [*messages_of(earlier), turn("assistant", answer), turn("user", text)],
    }


def turn(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": text}
