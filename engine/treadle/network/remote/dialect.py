"""A request -> the route and body that one server understands."""

from typing import Any

from msgspec import Struct

from treadle.errors import RequestError
from treadle.events import Provenance
from treadle.request import SAMPLING_FIELDS, Request, derived_seed, is_chat, job_id, listed, with_system
from treadle.runs.conversation import messages_of

_RENAMED = {"min_new_tokens": "min_tokens"}
_RENAMED_FOR_LLAMA_CPP = {"repetition_penalty": "repeat_penalty"}
_SENT_AS_THEY_ARE = {
    "ignore_eos",
    "min_new_tokens",
    "truncate_prompt_tokens",
    "chat_template_kwargs",
    *SAMPLING_FIELDS,
}
_TRANSLATED = {"id", "prompt", "messages", "token_ids", "system", "raw", "n", "choice", "max_new_tokens"}
_TRANSLATED |= {"stop", "seed", "logprobs", "json_schema"}
# Others may refuse an option that they do not know.
_COUNT_AS_THEY_GO = {"treadle", "vllm", "tensorrt_llm"}


class Card(Struct, frozen=True):
    """An entry of `/v1/models`."""

    id: str
    owned_by: str | None = None
    max_model_len: int | None = None
    engine: Any = None


class Dialect(Struct, frozen=True):
    card: Card
    engine: Provenance
    seed: int

    def call(self, request: Request) -> tuple[str, dict[str, Any]]:
        """Raises `RequestError` for a request that the server would not be told in full."""
        owner = self.card.owned_by
        body = self._for_treadle(request) if owner == "treadle" else self._for_others(request)
        options = {"include_usage": True}
        if owner in _COUNT_AS_THEY_GO:
            options["continuous_usage_stats"] = True
        if owner == "llamacpp":
            body = {_RENAMED_FOR_LLAMA_CPP.get(name, name): value for name, value in body.items()}
            body["timings_per_token"] = True
        body |= {"model": self.card.id, "stream": True, "stream_options": options}
        return "/chat/completions" if "messages" in body else "/completions", body

    def _for_treadle(self, request: Request) -> dict[str, Any]:
        seed = request.seed
        if seed is None:
            seed = derived_seed(self.seed, request.identity(), request.occurrence or 0)
        own = {"id": job_id(request, 0), "raw": request.raw, "max_new_tokens": request.max_new_tokens}
        return request.given_fields() | own | {"seed": seed, "return_result": True}

    def _for_others(self, request: Request) -> dict[str, Any]:
        given = request.given_fields()
        if foreign := sorted(given.keys() - _SENT_AS_THEY_ARE - _TRANSLATED):
            raise RequestError(f"`{foreign[0]}` is Treadle's own, and this server is not Treadle")
        body = {_RENAMED.get(name, name): given[name] for name in given if name in _SENT_AS_THEY_ARE}
        body |= _prompt(request) | {"max_tokens": request.max_new_tokens}
        if "messages" in body and (self.engine.url or "").startswith("https://api.openai.com/"):
            body["max_completion_tokens"] = body.pop("max_tokens")  # which its reasoning models refuse
        for name, kind in (("stop", str), ("stop_token_ids", int)):
            if stops := [stop for stop in listed(request.stop) if isinstance(stop, kind)]:
                body[name] = stops
        if request.seed is not None:  # each sample is a call of its own
            body["seed"] = request.seed + (request.choice or 0)
        if request.logprobs:
            body |= {"logprobs": True, "top_logprobs": 1} if "messages" in body else {"logprobs": 1}
        if request.json_schema is not None:
            named = {"name": "answer", "schema": request.json_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        return body


def _prompt(request: Request) -> dict[str, Any]:
    if sum(each is not None for each in (request.prompt, request.messages, request.token_ids)) != 1:
        raise RequestError("give exactly one of `prompt`, `messages` and `token_ids`")
    if is_chat(request):
        return {"messages": with_system(messages_of(request), request.system)}
    return {"prompt": request.prompt if request.token_ids is None else request.token_ids}
