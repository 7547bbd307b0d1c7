"""The web page, and signing in to it."""

from pathlib import Path
from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from mutoscope.api.keys import COOKIE, cookie_for, matches

FOLDER = Path(__file__).with_name("page")
_POLICY = "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob:; frame-ancestors 'none'"
_HEADERS = {"content-security-policy": _POLICY, "cache-control": "no-cache"}


def sign_in_page(wrong: bool = False) -> Response:
    text = (FOLDER / "sign-in.html").read_text(encoding="utf-8")
    if wrong:
        text = text.replace(" hidden", "")
    return HTMLResponse(text, 401, _HEADERS)


def page_routes(keys: list[str]) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    def index() -> Response:
        return HTMLResponse((FOLDER / "index.html").read_bytes(), headers=_HEADERS)

    @router.post("/login")
    async def sign_in(request: Request) -> Response:
        body = b""
        async for piece in request.stream():  # anyone may call this, so it reads very little
            body += piece
            if len(body) > 4096:
                break
        key = parse_qs(body.decode(errors="replace")).get("key", [""])[0].strip()
        if keys and not matches(key, keys):
            return sign_in_page(wrong=True)
        response = RedirectResponse("./", 303)
        secure = request.url.scheme == "https"
        response.set_cookie(COOKIE, cookie_for(key), 30 * 86400, secure=secure, httponly=True, samesite="strict")
        return response

    return router
