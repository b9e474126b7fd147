"""Every route of the API."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from treadle.errors import RequestError
from treadle.network.server.calls import read_object
from treadle.network.server.completions import Completions, read_body
from treadle.network.server.errors import ApiError, json_response
from treadle.network.server.guard import Guard
from treadle.network.server.metrics import Metrics
from treadle.network.server.model import Model
from treadle.network.server.settings import Settings
from treadle.network.server.switchboard import Switchboard
from treadle.request import Request
from treadle.runs.records import converted
from treadle.sampling import Count

Endpoint = Callable[[HttpRequest], Awaitable[Response]]


class _Text(Struct):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool = True


class _Tokens(Struct):
    tokens: list[Count]


class Routes:
    """Make it on the event loop. Calls that come while the model loads wait for it."""

    def __init__(self, settings: Settings, switchboard: Switchboard, metrics: Metrics):
        self._settings, self._switchboard, self._metrics = settings, switchboard, metrics
        self._started = int(time.time())
        self._opening = asyncio.create_task(self._open())

    def app(self) -> ASGIApp:
        completions = Completions(self._settings, self._switchboard, self._model)
        routes = [
            Route("/v1/completions", completions, methods=["POST"]),
            Route("/v1/chat/completions", completions, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
            Route("/metrics", self._page_of_metrics),
            Route("/tokenize", self._on_a_thread(_tokenize), methods=["POST"]),
            Route("/detokenize", self._on_a_thread(_detokenize), methods=["POST"]),
            Route("/tokenizer_info", self._tokenizer_info),
        ]
        handlers = dict.fromkeys((ApiError, RequestError, HTTPException, Exception), _error_response)
        return Guard(Starlette(routes=routes, exception_handlers=handlers), self._settings.api_key)

    async def _open(self) -> Model | None:
        try:
            return await asyncio.to_thread(Model, self._settings, await self._switchboard.ready())
        except ApiError:
            return None

    async def _model(self) -> Model:
        await self._switchboard.ready()
        model = await asyncio.shield(self._opening)
        assert model
        return model

    async def _health(self, _: HttpRequest) -> Response:
        if not self._opening.done():
            raise ApiError(503, "the model is loading")
        await self._model()
        return json_response({"status": "ok"})

    async def _models(self, request: HttpRequest) -> Response:
        model, base = await self._model(), self._settings.served_name
        shared = {"object": "model", "created": self._started, "owned_by": "treadle", "root": base}
        shared |= {"max_model_len": model.capacity, "engine": model.provenance}
        cards = {
            name: {"id": name, "parent": None if name == base else base} | shared
            for name in (base, *self._settings.adapters)
        }
        if (name := request.path_params.get("name")) is None:
            return json_response({"object": "list", "data": list(cards.values())})
        if name not in cards:
            raise ApiError(404, "there is no such model; /v1/models lists them", "model_not_found")
        return json_response(cards[name])

    async def _page_of_metrics(self, _: HttpRequest) -> Response:
        return Response(self._metrics.page(), media_type=CONTENT_TYPE_LATEST)

    async def _tokenizer_info(self, _: HttpRequest) -> Response:
        model = await self._model()
        named = {"bos_token": model.tokenizer.bos_id, "eos_token": model.tokenizer.eos_id}
        return json_response(
            {name: None if token is None else model.decode([token]) for name, token in named.items()}
        )

    def _on_a_thread(self, work: Callable[[Model, dict[str, Any]], object]) -> Endpoint:
        async def endpoint(request: HttpRequest) -> Response:
            with self._switchboard.line():
                body, model = await read_body(request), await self._model()
                return await asyncio.to_thread(lambda: json_response(work(model, read_object(body))))

        return endpoint


def _tokenize(model: Model, fields: dict[str, Any]) -> object:
    text = converted(fields, _Text)
    if (text.prompt is None) == (text.messages is None):
        raise RequestError("give one of `prompt` and `messages`")
    tokens = model.encode(Request(prompt=text.prompt, messages=text.messages), text.add_special_tokens)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.capacity}


def _detokenize(model: Model, fields: dict[str, Any]) -> object:
    return {"prompt": model.decode(converted(fields, _Tokens).tokens)}


async def _error_response(_: HttpRequest, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case RequestError():
            return ApiError(400, str(error)).response()
        case HTTPException():
            return ApiError(error.status_code, error.detail).response()
    return ApiError(500, f"the server failed with {type(error).__name__}").response()
