"""The two completion routes: one call, from its body to its last byte."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from treadle.errors import RequestError
from treadle.network.server.calls import Call, read_call
from treadle.network.server.errors import ApiError, json_response
from treadle.network.server.model import Model
from treadle.network.server.replies import Reply, as_event
from treadle.network.server.settings import MAX_BODY_BYTES, PATIENCE_S, Settings
from treadle.network.server.switchboard import Line, Switchboard
from treadle.request import Unreadable

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_DONE = b"data: [DONE]\n\n"
ERROR_CHARACTERS = 1000


async def read_body(request: HttpRequest) -> bytes:
    too_large = ApiError(413, f"the body is over {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(PATIENCE_S):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive within {PATIENCE_S:.0f} seconds") from None
    return bytes(body)


class Completions:
    """A plain ASGI app, since a call must notice a disconnection whether or not it is streamed."""

    def __init__(self, settings: Settings, switchboard: Switchboard, model: Callable[[], Awaitable[Model]]):
        self._settings, self._switchboard, self._model = settings, switchboard, model
        self._numbers = itertools.count(step=settings.max_queue)  # which leaves one for each prompt

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._switchboard.line() as line:
            body = await read_body(HttpRequest(scope, receive))
            # Once the body is read, the only message that can still come is that the client has gone.
            gone = asyncio.ensure_future(receive())
            answer = asyncio.create_task(self._answer(body, line, scope, receive, send))
            try:
                await asyncio.wait([gone, answer], return_when=asyncio.FIRST_COMPLETED)
                if answer.done() and not answer.cancelled():
                    answer.result()
            finally:
                gone.cancel()
                answer.cancel()

    async def _answer(self, body: bytes, line: Line, scope: Scope, receive: Receive, send: Send) -> None:
        model = await self._model()
        try:
            call = await asyncio.to_thread(self._checked, body, model, "chat" in scope["path"])
        except RequestError as error:
            message = str(error)[:ERROR_CHARACTERS]
            self._switchboard.note_refusal(Unreadable(error=message, origin=scope["path"]))
            raise ApiError(400, message) from None
        self._switchboard.submit(line, call.samples)
        reply, loop = Reply(call, model), asyncio.get_running_loop()
        async with asyncio.timeout(None) as patience:
            line.on_complete = lambda: patience.reschedule(loop.time() + PATIENCE_S)
            try:
                if call.stream:
                    await _stream(reply, line, send)
                else:
                    while not reply.complete:
                        reply.take(await line.take())
                    whole = await asyncio.to_thread(reply.whole) if reply.slow_to_write else reply.whole()
                    await json_response(whole)(scope, receive, send)
            finally:
                line.on_complete = lambda: None

    def _checked(self, body: bytes, model: Model, chat: bool) -> Call:
        call = read_call(body, self._settings, next(self._numbers), chat=chat)
        model.check(call.requests)
        return call


async def _stream(reply: Reply, line: Line, send: Send) -> None:
    def written() -> bytes:
        return b"".join(map(as_event, reply.chunks()))

    reply.take(await line.take())  # a job that the engine refuses can still get its status
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        while True:
            data = await asyncio.to_thread(written) if reply.slow_to_write else written()
            if reply.complete:
                break
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})
            while (plain := reply.plain_chunk(events := await line.take())) is not None:
                if plain:
                    await send({"type": "http.response.body", "body": plain, "more_body": True})
            reply.take(events)
    except ApiError as error:
        data = as_event(error.body())
    await send({"type": "http.response.body", "body": data + _DONE})
