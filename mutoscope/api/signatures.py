"""Links and tokens. Each lets its bearer do one thing as the caller that it was signed for, until it expires."""

import hmac
import json
import math
import re
import time

from starlette.requests import HTTPConnection

from mutoscope.api.callers import Caller
from mutoscope.settings import Settings

STREAM_PATH = "/v1/realtime/video"


class Signer:
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def tag(self, text: str) -> str:
        """A short name for it, from which nobody without the secret learns anything."""
        return self._mac("tag", text)[:16]

    def sign(self, caller: Caller, purpose: str, expires: int) -> str:
        return f"{self.tag(caller.digest)}.{self._mac('grant', caller.digest, purpose, str(expires))}"

    def is_valid(self, caller: Caller, purpose: str, expires: str, signature: str) -> bool:
        if not re.fullmatch("[1-9][0-9]{0,11}", expires) or int(expires) < time.time():
            return False
        wanted = self.sign(caller, purpose, int(expires))
        return hmac.compare_digest(signature.encode(errors="replace"), wanted.encode())

    def _mac(self, *parts: str) -> str:
        return hmac.new(self._secret, json.dumps(parts).encode(), "sha256").hexdigest()


def signed_link(signer: Signer, settings: Settings, call: HTTPConnection, caller: Caller, video_id: str) -> str:
    """It stays the same for a tenth of its life, so that a page that polls does not load the video again."""
    step = math.ceil(settings.link_seconds / 10)
    expires = math.ceil((time.time() + settings.link_seconds) / step) * step
    path = f"/v1/videos/{video_id}/content"
    root = (settings.public_url or str(call.base_url)).rstrip("/")
    return f"{root}{path}?expires={expires}&signature={signer.sign(caller, path, expires)}"


def stream_token(signer: Signer, settings: Settings, caller: Caller) -> tuple[str, int]:
    """With the time at which it expires."""
    expires = math.ceil(time.time() + settings.token_seconds)
    return f"{expires}.{signer.sign(caller, STREAM_PATH, expires)}", expires


def grant_in(call: HTTPConnection) -> tuple[str, str, str] | None:
    """The purpose, expiry and signature that a call's query string holds, on the two routes that take them."""
    path = call.scope["path"]
    query = call.query_params
    if call.scope["type"] == "websocket":
        if path != STREAM_PATH or "token" not in query:
            return None
        expires, _, signature = query["token"].partition(".")
        return path, expires, signature
    is_download = call.scope["method"] in ("GET", "HEAD") and re.fullmatch("/v1/videos/[^/]+/content", path)
    if not is_download or "signature" not in query:
        return None
    return path, query.get("expires", ""), query["signature"]
