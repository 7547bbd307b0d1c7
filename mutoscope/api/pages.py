"""The web page, and signing in to it. Redirects are relative, so that a proxy may serve it under a path."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles

from mutoscope.api.errors import error_response
from mutoscope.api.keys import Keyring
from mutoscope.scheduler.keys import cookie_for
from mutoscope.settings import Settings

FOLDER = Path(__file__).with_name("page")
_POLICY = "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob:; frame-ancestors 'none'"
_HEADERS = {"content-security-policy": _POLICY, "cache-control": "no-cache"}
_SIGNED_IN_SECONDS = 30 * 86400


class PageFiles(StaticFiles):
    """A browser asks each time, or after an upgrade it would mix old and new modules."""

    def file_response(self, *args: Any, **options: Any) -> Response:
        response = super().file_response(*args, **options)
        response.headers["cache-control"] = "no-cache"
        return response


def sign_in_page(wrong: bool = False) -> Response:
    text = (FOLDER / "sign-in.html").read_text(encoding="utf-8")
    if wrong:
        text = text.replace(" hidden", "")
    return HTMLResponse(text, 401, _HEADERS)


def page_routes(keyring: Keyring, settings: Settings) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def answer(request: Request, cookie: str, seconds: int) -> Response:
        response: Response = RedirectResponse("./", 303)
        if _wants_json(request):
            response = JSONResponse({"signed_in": bool(cookie)})
        behind_tls = f"{settings.public_url}/".startswith(f"https://{request.headers.get('host')}/")
        secure = request.url.scheme == "https" or behind_tls
        name = keyring.cookie_name(request)
        response.set_cookie(name, cookie, seconds, secure=secure, httponly=True, samesite="strict")
        return response

    @router.get("/")
    def index() -> Response:
        return HTMLResponse((FOLDER / "index.html").read_bytes(), headers=_HEADERS)

    @router.get("/login")
    @router.get("/logout")
    async def home() -> Response:
        """Where a reload or a bookmark leads."""
        return RedirectResponse("./", 303)

    @router.post("/login")
    async def sign_in(request: Request) -> Response:
        if not await keyring.locked():
            return answer(request, "", 0)
        cookie = cookie_for(await _posted_key(request))
        if await keyring.with_cookie(cookie):
            return answer(request, cookie, _SIGNED_IN_SECONDS)
        if _wants_json(request):
            return error_response(401, "that key is not valid", "key")
        return sign_in_page(wrong=True)

    @router.post("/logout")
    async def sign_out(request: Request) -> Response:
        return answer(request, "", 0)

    return router


def _wants_json(request: Request) -> bool:
    accept = request.headers.get("accept", "")
    if "text/html" in accept:
        return False
    return "application/json" in accept or "application/json" in request.headers.get("content-type", "")


async def _posted_key(request: Request) -> str:
    """From a form, or from JSON."""
    body = b""
    async for piece in request.stream():  # anyone may call this, so it reads very little
        body += piece
        if len(body) > 4096:
            return ""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(body)["key"]).strip()
    return parse_qs(body.decode(errors="replace")).get("key", [""])[0].strip()
