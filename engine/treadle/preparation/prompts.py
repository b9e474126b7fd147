"""A request's prompt as the model sees it."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from treadle.checkpoint import Tokenizer
from treadle.errors import RequestError
from treadle.preparation.lengths import Limits
from treadle.request import Request, with_system


class Prompts:
    def __init__(self, tokenizer: Tokenizer, limits: Limits):
        self._tokenizer = tokenizer
        self._limits = limits

    def render(self, request: Request) -> tuple[str | None, list[int]]:
        """The text, unless the request gave token ids, and the tokens."""
        if request.token_ids is not None:
            return None, list(request.token_ids)
        if request.prompt is not None and request.raw:
            return request.prompt, self._encode_raw(request.prompt, request)
        if self._tokenizer.template is None:
            raise RequestError(
                "the model has no chat template, so give a `prompt` instead of `messages`, "
                "or name a template with --chat-template"
            )
        text = self._tokenizer.template.render(_conversation(request), request.chat_template_kwargs)
        return text, self._encode(text, request, add_special_tokens=False)  # the template writes its own

    def negative(self, request: Request, token_ids: list[int]) -> list[int]:
        """The negative prompt takes the place of the prompt, or of a chat's last message."""
        if not request.negative_prompt:
            return token_ids[-1:]  # as in transformers
        if request.messages is not None:
            last = {"role": "user", "content": request.negative_prompt}
            request = replace(request, messages=[*request.messages[:-1], last])
        else:
            raw = request.raw or request.token_ids is not None
            request = replace(request, prompt=request.negative_prompt, token_ids=None, raw=raw)
        return self.render(request)[1] or token_ids[-1:]

    def _encode_raw(self, text: str, request: Request) -> list[int]:
        token_ids = self._encode(text, request, add_special_tokens=request.add_bos is None)
        if not request.add_bos:
            return token_ids
        bos = self._tokenizer.bos_id
        if bos is None:
            raise RequestError("`add_bos` is set, but the model has no BOS token")
        return token_ids if token_ids[:1] == [bos] else [bos, *token_ids]

    def _encode(self, text: str, request: Request, *, add_special_tokens: bool) -> list[int]:
        # Tokenising takes about a second a megabyte, which the other jobs would have to wait for.
        capacity = self._limits.capacity
        if len(text) > capacity and len(text) > (most := capacity * self._tokenizer.longest_token):
            if not request.truncate_prompt_tokens:
                raise RequestError(
                    f"the prompt has {len(text):,} characters, far more than fit in {self._limits}"
                )
            if len(text) > 2 * most:  # the seam is among the tokens that will be dropped
                text = text[:most] + text[-most:]
        return self._tokenizer.encode(text, add_special_tokens)


def _conversation(request: Request) -> list[Mapping[str, Any]]:
    if request.messages is None:
        messages = [{"role": "user", "content": request.prompt}]
    else:
        messages = [_message(message, f"`messages[{i}]`") for i, message in enumerate(request.messages)]
        if not any(message.get("content") or message.get("tool_calls") for message in messages):
            raise RequestError("every one of `messages` is empty")
    return with_system(messages, request.system)


def _message(given: Mapping[str, Any], where: str) -> dict[str, Any]:
    message = {name: value for name, value in given.items() if value is not None}
    role, content = message.get("role"), message.get("content")
    if not (role and isinstance(role, str)):
        raise RequestError(f'{where} needs a `role`, such as "user"')
    if role == "developer":  # OpenAI's newer name, which many templates would drop
        message["role"] = "system"
    if isinstance(content, list | tuple):
        if not all(map(_is_text_part, content)):
            raise RequestError(f'{where} has a content part that is not {{"type": "text", "text": "..."}}')
        message["content"] = "".join(part["text"] for part in content)
    elif not (isinstance(content, str) or (content is None and "tool_calls" in message)):
        raise RequestError(f"{where} needs a `content`: a string or a list of text parts")
    return message


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
