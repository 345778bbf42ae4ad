"""Turns away the requests that should not reach the API: by their headers, and then by the size of their bodies."""

import asyncio
import hmac
import socket

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from looplm.serve import page
from looplm.serve.errors import ApiError
from looplm.serve.load import LIGHT, Allowance, Claim, weight_when_parsed
from looplm.serve.settings import Settings, is_address, is_loopback

MAX_BODY_BYTES = 8 << 20
MAX_BODY_SECONDS = 60
_OPEN_PATHS = {"/health", *page.OPEN_PATHS}  # the page asks for the key itself


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._is_public = not is_loopback(settings.host)
        own_names = [settings.host, socket.gethostname()] if self._is_public else []
        self._names = {_without_port(name) for name in (*own_names, *settings.allowed_hosts)}
        self._allowance = Allowance()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        claim = Claim(self._allowance, scope)
        try:
            try:
                self._check_headers(scope)
                # Nothing reads a body that is sent to an open path, so a client without the key can claim nothing.
                if scope["path"] not in _OPEN_PATHS:
                    receive = _replaying(await _admitted_body(Request(scope, receive), claim), receive)
            except ApiError as refusal:
                claim.release()
                return await refusal.response(scope["path"])(scope, receive, send)
            except ClientDisconnect:
                return None
            return await self._app(scope, receive, send)
        finally:
            claim.release()

    def _check_headers(self, scope: Scope) -> None:
        settings = self._settings
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not self._is_own(_without_port(host)):
            raise ApiError(400, f"the Host header {host!r:.80} does not name this server; see --allow-host")
        origin = headers.get("origin")
        is_foreign = origin is not None and origin.partition("://")[2].lower() != host.lower()
        if is_foreign and not {origin, "*"} & set(settings.allowed_origins):
            raise ApiError(403, f"pages from {origin!r:.80} may not use this server; see --allow-origin")
        if settings.api_key and scope["path"] not in _OPEN_PATHS and not _has_key(headers, settings.api_key):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        _check_size(int(headers.get("content-length", 0)))

    def _is_own(self, name: str) -> bool:
        """A web page can point a name of its own at this machine, but it cannot do that with an address."""
        return is_loopback(name) or (self._is_public and is_address(name)) or bool({name, "*"} & self._names)


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return any(hmac.compare_digest(each.strip().encode(), key.encode()) for each in offered)


def _without_port(host: str) -> str:
    return (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


async def _admitted_body(request: Request, claim: Claim) -> bytes:
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            body = await _read(request, claim)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {MAX_BODY_SECONDS} seconds") from None
    if len(body) <= LIGHT:
        claim.add(weight_when_parsed(body))
    else:
        async with claim.turn():
            claim.add(await run_in_threadpool(weight_when_parsed, body))
    return body


async def _read(request: Request, claim: Claim) -> bytes:
    """Only bytes that have come are claimed, so merely announcing a large body takes nothing from others."""
    body = bytearray()
    async for part in request.stream():
        _check_size(len(body) + len(part))  # a chunked body does not state its length
        claim.add(len(part))
        body += part
    return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
