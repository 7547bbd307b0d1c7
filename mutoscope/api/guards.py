"""Checks that run before any route."""

import ipaddress
import re
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mutoscope.api.callers import SCOPE_KEY, Caller
from mutoscope.api.errors import error_response
from mutoscope.api.keys import has_key
from mutoscope.api.pages import sign_in_page
from mutoscope.scheduler import link
from mutoscope.settings import Settings


class BodyLimit:
    """Refuses an oversized body by its declared length, or as soon as it has grown too long."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        refusal = f"the body is over this server's limit of {self._limit} bytes"
        if int(Headers(scope=scope).get("content-length", 0)) > self._limit:
            return await error_response(413, refusal)(scope, receive, send)
        seen = 0

        async def counted() -> Message:
            nonlocal seen
            message = await receive()
            seen += len(message.get("body", b""))
            if seen > self._limit:
                raise HTTPException(413, refusal)
            return message

        await self._app(scope, counted, send)


class Gate:
    """Keeps out other sites' pages, and callers without a key."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._keys = settings.keys
        self._origins = settings.origins
        self._local_only = not (self._keys or settings.allow_unauthenticated)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SCOPE_KEY] = Caller()
        refusal = None if _is_exempt(scope) else self._refusal(HTTPConnection(scope))
        answer = refusal or self._app
        await answer(scope, receive, send)

    def _refusal(self, call: HTTPConnection) -> Response | None:
        host = call.headers.get("host", "").lower()
        origin = call.headers.get("origin")
        path = call.scope["path"]
        advice = "the operator can allow it in MUTOSCOPE_ALLOWED_ORIGINS"
        # Otherwise any site could point its own name at this machine, and so become the same origin.
        if self._local_only and not (_is_local(host) or host in map(_authority, self._origins)):
            problem = f"a server without an API key does not answer to the name {host[:80]!r}"
            return error_response(403, f"{problem}; {advice}")
        foreign = origin is not None and _authority(origin) != host and origin.lower() not in self._origins
        if foreign and call.scope.get("method") not in ("GET", "HEAD"):
            return error_response(403, f"a page from {str(origin)[:80]!r} may not call this server; {advice}")
        if not self._keys or path in ("/login", "/page/style.css") or has_key(call, self._keys):
            return None
        if path == "/":
            return sign_in_page()
        needed = "a valid API key is needed, as `Authorization: Bearer KEY`"
        return error_response(401, needed, headers={"www-authenticate": "Bearer"})


def _is_exempt(scope: Scope) -> bool:
    if scope["type"] == "lifespan" or scope["path"] in ("/healthz", "/readyz"):
        return True
    # A worker's dial-back has a secret of its own.
    return scope["type"] == "websocket" and scope["path"].startswith(f"{link.PATH}/")


def _authority(origin: str) -> str:
    return origin.lower().partition("://")[2] or "none"


def _is_local(host: str) -> bool:
    name = re.sub(":[0-9]+$", "", host).strip("[]")
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return name in ("", "localhost") or name.endswith(".localhost")
