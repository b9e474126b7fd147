"""The body of an OpenAI call -> Treadle's requests, and the form that the reply is to take."""

import secrets
from typing import Any

import msgspec
from msgspec import Struct

from treadle.errors import RequestError
from treadle.network.server import settings as limits
from treadle.network.server.errors import ApiError
from treadle.network.server.settings import Settings
from treadle.request import Request, listed
from treadle.runs.openai_fields import translated
from treadle.runs.records import converted, parse_json

_COMPILED = ("json_schema", "regex", "choices", "grammar", "forced_prefix")


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Envelope(Struct):
    """The fields that are no part of a `Request`, or that mean something else there."""

    model: str | None = None
    lora: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    echo: bool = False
    return_result: bool = False


class Call(Struct, frozen=True, kw_only=True):
    id: str
    model: str
    chat: bool
    requests: list[Request]  # one for each prompt
    stream: bool
    final_usage: bool
    running_usage: bool
    echo: bool
    score_only: bool  # `max_tokens` is 0, so the one token that a job must make is left out
    return_result: bool

    @property
    def samples(self) -> list[Request]:
        """One for each of the reply's choices."""
        return [sample for request in self.requests for sample in request.samples()]


def read_object(body: bytes) -> dict[str, Any]:
    """Clients write null for a field that they do not set."""
    try:
        fields = parse_json(body.decode("utf-8-sig"))
    except UnicodeError:
        raise RequestError("the body is not UTF-8 text") from None
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}


def read_call(body: bytes, settings: Settings, number: int, *, chat: bool) -> Call:
    """`number` is different for every call, so that equal ones draw different samples."""
    given = read_object(body)
    envelope = converted(given, _Envelope)
    if chat and envelope.echo:
        raise RequestError("`echo` belongs to /v1/completions")
    prompts = _prompts(given, chat)
    call_id = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}"
    model, adapter = _adapter(given, envelope, settings)
    own = translated(
        {name: value for name, value in given.items() if name not in _Envelope.__struct_fields__}
    )
    if envelope.echo and own.get("logprobs"):
        own["prompt_logprobs"] = True
    fields = {**settings.defaults, "id": call_id, "raw": not chat} | own | adapter
    if score_only := envelope.echo and fields.get("max_new_tokens") == 0:
        fields["max_new_tokens"] = 1
    shared = Request.from_fields(fields)
    _check_limits(shared, len(prompts), len(body), settings)
    requests = [_with_prompt(shared, prompt, number + place) for place, prompt in enumerate(prompts)]
    return Call(
        id=call_id,
        model=model,
        chat=chat,
        requests=requests,
        stream=envelope.stream,
        final_usage=bool(envelope.stream_options.include_usage),
        running_usage=bool(envelope.stream_options.continuous_usage_stats),
        echo=envelope.echo,
        score_only=score_only,
        return_result=envelope.return_result,
    )


def _prompts(given: dict[str, Any], chat: bool) -> list[dict[str, Any]]:
    """Takes them out of `given`."""
    wanted = "messages" if chat else "token_ids" if "token_ids" in given else "prompt"
    if wanted not in given:
        raise RequestError(f"`{wanted}` is missing")
    prompt = given.pop(wanted)
    if wanted != "prompt":
        return [{wanted: prompt}]
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return [
        {"token_ids" if isinstance(each, list) else "prompt": each}
        for each in (prompt if several else [prompt])
    ]


def _with_prompt(shared: Request, prompt: dict[str, Any], occurrence: int) -> Request:
    checked = Request.from_fields(prompt)
    own = {name: getattr(checked, name) for name in prompt}
    # With an occurrence given, the engine keeps no count of the requests that it has seen.
    return msgspec.structs.replace(shared, occurrence=occurrence, **own)


def _adapter(given: dict[str, Any], envelope: _Envelope, settings: Settings) -> tuple[str, dict[str, str]]:
    """The model's name, and the `lora` field. A client's own words never become a path."""
    if "lora_scale" in given:  # each strength would be loaded anew, while every job waits
        raise RequestError("`lora_scale` is for the server's operator to set")
    name = envelope.lora or envelope.model or settings.served_name
    if name in settings.adapters:
        return name, {"lora": settings.adapters[name]}
    # Where there is only one thing to ask for, any name will do: many clients insist on one of OpenAI's.
    if envelope.lora is not None or (settings.adapters and name != settings.served_name):
        raise ApiError(404, "there is no such model or adapter; /v1/models lists them", "model_not_found")
    return settings.served_name, {}


def _check_limits(request: Request, prompts: int, body_bytes: int, settings: Settings) -> None:
    most = {"n": limits.MAX_SAMPLES, "top_logprobs": limits.MAX_TOP_LOGPROBS}
    if request.endless:
        most["max_new_tokens"] = limits.MAX_ENDLESS_TOKENS
    fields = request.given_fields()
    for name, limit in most.items():
        if fields.get(name, 0) > limit:
            raise RequestError(f"`{name}` can be at most {limit:,} on this server")
    for name in filter(fields.__contains__, (*_COMPILED, *limits.MAX_ITEMS)):
        if len(msgspec.json.encode(fields[name])) > limits.MAX_CONTROL_BYTES:
            raise RequestError(f"`{name}` can have at most {limits.MAX_CONTROL_BYTES:,} bytes on this server")
        if name in limits.MAX_ITEMS and len(listed(fields[name])) > limits.MAX_ITEMS[name]:
            raise RequestError(f"`{name}` can have at most {limits.MAX_ITEMS[name]} entries on this server")
    samples = len(request.samples())
    if prompts * samples > settings.max_queue:
        raise ApiError(
            413, f"the call makes {prompts * samples:,} jobs; the queue holds {settings.max_queue:,}"
        )
    # Every job checks its settings and tokenises its prompt for itself, between the engine's steps.
    settings_bytes = len(msgspec.json.encode((fields, request.meta)))
    if samples * (body_bytes + (prompts - 1) * settings_bytes) > limits.MAX_BODY_BYTES:
        raise ApiError(413, f"written out for each job, the call is over {limits.MAX_BODY_BYTES:,} bytes")
