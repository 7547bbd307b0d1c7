"""API keys, and the cookie that a browser holds in place of one."""

import hmac

from starlette.requests import HTTPConnection

COOKIE = "mutoscope"


def cookie_for(key: str) -> str:
    return hmac.new(key.encode(), b"page", "sha256").hexdigest()


def matches(given: str, wanted: list[str]) -> bool:
    """Every one is compared, so that the time taken says nothing."""
    results = [hmac.compare_digest(given.encode(errors="replace"), one.encode()) for one in wanted]
    return any(results)


def has_key(call: HTTPConnection, keys: list[str]) -> bool:
    scheme, _, key = call.headers.get("authorization", "").partition(" ")
    bearer = scheme.lower() == "bearer" and matches(key.strip(), keys)
    return bearer or matches(call.cookies.get(COOKIE, ""), [cookie_for(key) for key in keys])
