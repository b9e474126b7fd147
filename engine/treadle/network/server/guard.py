"""Who may call: a holder of the key, or with none a program on this computer. Never a web page."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.network.server.errors import ApiError
from treadle.network.system import is_loopback


class Guard:
    def __init__(self, app: ASGIApp, key: str | None):
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return ApiError(403, "a web page cannot call this server")
        if self._key is None:
            # A page whose own name has been pointed at this computer sends no Origin, but it sends that name.
            if not is_loopback(_name(headers.get("host", "localhost"))):
                return ApiError(403, "without an API key, this server answers only as localhost or 127.0.0.1")
        elif path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), self._key.encode())):
                return ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        # A page can send the types of a form without asking first.
        if headers.get("content-type", "").partition(";")[0].strip().lower() not in {"", "application/json"}:
            return ApiError(415, "send the body with the header Content-Type: application/json")
        return None


def _name(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()
