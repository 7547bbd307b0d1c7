"""The keys that a server accepts, as it last read them."""

import asyncio
import hmac
import time
from contextlib import suppress
from typing import NamedTuple

from anyio import CapacityLimiter, to_thread
from sqlalchemy.exc import SQLAlchemyError
from starlette.requests import HTTPConnection

from mutoscope.api.callers import Caller
from mutoscope.api.signatures import Signer
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.keys import FRESH_SECONDS, cookie_for, digest_of


def matches(given: str, wanted: list[str]) -> bool:
    """Every one is compared, so that the time taken says nothing."""
    results = [hmac.compare_digest(given.encode(errors="replace"), one.encode()) for one in wanted]
    return any(results)


class _Reading(NamedTuple):
    by_digest: dict[str, Caller]
    by_tag: dict[str, Caller]
    locked: bool  # whether a key is needed
    began_at: float


class Keyring:
    """A method that needs the table raises SQLAlchemyError if it cannot be read, and never answers from an old copy."""

    def __init__(self, backend: Backend) -> None:
        self.signer = Signer(backend.keys.signing_secret())
        self._keys = backend.keys
        digests = [digest_of(cookie_for(key)) for key in backend.settings.keys]
        self._operators = {digest: Caller(None, digest) for digest in digests}
        self._last = _Reading({}, {}, True, -float("inf"))
        self._reading: asyncio.Task[_Reading] | None = None
        self._thread = CapacityLimiter(1)  # of its own, so that it neither waits for the routes' nor takes one

    async def locked(self) -> bool:
        return bool(self._operators) or (await self._current()).locked

    async def holder(self, call: HTTPConnection) -> Caller | None:
        """Of the key in the Authorization header, or else of the cookie."""
        cookies = []
        scheme, _, key = call.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            cookies.append(cookie_for(key.strip()))
        if self.cookie_name(call) in call.cookies:
            cookies.append(call.cookies[self.cookie_name(call)])
        for cookie in cookies:
            caller = await self.with_cookie(cookie)
            if caller:
                return caller
        return None

    async def with_cookie(self, cookie: str) -> Caller | None:
        digest = digest_of(cookie)
        return self._operators.get(digest) or (await self._current()).by_digest.get(digest)

    async def signed(self, purpose: str, expires: str, signature: str) -> Caller | None:
        """Whoever this was signed for, while that key is valid and the time has not passed."""
        caller = (await self._current()).by_tag.get(signature.partition(".")[0])
        if caller and self.signer.is_valid(caller, purpose, expires, signature):
            return caller
        return None

    async def is_valid(self, caller: Caller) -> bool:
        """Whether one that was let in would still be."""
        return caller.digest in self._operators or caller.digest in (await self._current()).by_digest

    async def wait_for_revocation(self, caller: Caller) -> None:
        """An outage is no revocation: a live stream outlasts a restart of the database."""
        while True:
            await asyncio.sleep(FRESH_SECONDS)
            with suppress(SQLAlchemyError):
                if not await self.is_valid(caller):
                    return

    def cookie_name(self, call: HTTPConnection) -> str:
        """Browsers share cookies among a host's ports and paths. The API processes of one deployment agree on it."""
        return f"mutoscope_{self.signer.tag(call.headers.get('host', '').lower())}"

    async def _current(self) -> _Reading:
        """All who need a newer reading wait for the same one, and share its failure."""
        oldest = time.monotonic() - FRESH_SECONDS
        while self._last.began_at < oldest:
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(to_thread.run_sync(self._read, limiter=self._thread))
                self._reading.add_done_callback(_note_failure)
            self._last = await asyncio.shield(self._reading)
        return self._last

    def _read(self) -> _Reading:
        began_at = time.monotonic()
        keys = self._keys.all()
        callers = [Caller(key, key.digest) for key in keys if key.revoked_at is None]
        callers += self._operators.values()
        locked = bool(keys or self._operators)
        if not locked:
            callers.append(Caller())
        by_digest = {caller.digest: caller for caller in callers}
        by_tag = {self.signer.tag(caller.digest): caller for caller in callers}
        return _Reading(by_digest, by_tag, locked, began_at)


def _note_failure(reading: asyncio.Task[_Reading]) -> None:
    """Or asyncio would log it, if all who waited have gone."""
    if not reading.cancelled():
        reading.exception()
