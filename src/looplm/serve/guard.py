"""Turns away, before their bodies are read, the requests that should not reach the API."""

import hmac
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from looplm.serve.errors import ApiError
from looplm.serve.settings import Settings, is_address, is_loopback

MAX_BODY_BYTES = 8 << 20
_OPEN_PATHS = ("/", "/health")  # the page asks for the key itself


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._is_public = not is_loopback(settings.host)
        own_names = [settings.host, socket.gethostname()] if self._is_public else []
        self._names = {_without_port(name) for name in (*own_names, *settings.allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            return await refusal.response()(scope, receive, send)
        size = 0

        async def counted() -> Message:  # a chunked body does not state its length
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > MAX_BODY_BYTES:
                raise _too_large()
            return message

        return await self._app(scope, counted, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers, settings = Headers(scope=scope), self._settings
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_own(_without_port(host)):
            return ApiError(400, f"the Host header {host!r:.80} does not name this server; see --allow-host")
        is_foreign = origin is not None and origin.partition("://")[2].lower() != host.lower()
        if is_foreign and not {origin, "*"} & set(settings.allowed_origins):
            return ApiError(403, f"pages from {origin!r:.80} may not use this server; see --allow-origin")
        if settings.api_key and scope["path"] not in _OPEN_PATHS:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), settings.api_key.encode()):
                message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
                return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return _too_large() if int(headers.get("content-length", 0)) > MAX_BODY_BYTES else None

    def _is_own(self, name: str) -> bool:
        """A web page can point a name of its own at this machine, but it cannot do that with an address."""
        return is_loopback(name) or (self._is_public and is_address(name)) or bool({name, "*"} & self._names)


def _without_port(host: str) -> str:
    return (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()


def _too_large() -> ApiError:
    return ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
