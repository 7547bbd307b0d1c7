"""Checks that run before any route."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mutoscope.api.errors import error_response


class BodyLimit:
    """Refuses an oversized body by its declared length, or as soon as it has grown too long."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app, self._limit = app, limit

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
