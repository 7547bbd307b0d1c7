"""Render a batch on a running server."""

import itertools
import logging
import time
from collections import deque

from mutoscope.batch.bars import Bars
from mutoscope.batch.folder import Folder
from mutoscope.batch.names import short_digest
from mutoscope.batch.plan import Item
from mutoscope.client import Client
from mutoscope.errors import RequestError, ServerError
from mutoscope.models.lookup import known_model
from mutoscope.models.spec import ModelSpec, spec_from_json

log = logging.getLogger(__name__)
PATIENCE = 900  # seconds for which the server may be away
_WAITING = 8  # jobs of ours in its queue: enough to keep every worker busy, and others get their turn


def served_models(client: Client) -> list[ModelSpec]:
    return [
        known_model(model["id"]) or spec_from_json(model["_spec"]) for model in client._call("GET", "models")["data"]
    ]


class Remote:
    def __init__(self, items: list[Item], folder: Folder, bars: Bars, client: Client) -> None:
        self._waiting, self._folder, self._bars, self._client = deque(items), folder, bars, client
        self._sent: dict[str, Item] = {}

    def run(self) -> None:
        seen = changed = time.monotonic()
        away = False
        while self._waiting or self._sent:
            before = len(self._waiting), len(self._sent)
            try:
                self._submit(_WAITING - self._collect())
                seen, away = time.monotonic(), False
            except ServerError as error:
                if error.status in (401, 403) or time.monotonic() - seen > PATIENCE:
                    raise
                if not away:
                    log.warning("Waiting up to %d minutes for the server: %s", PATIENCE // 60, error)
                away = True
            if before != (len(self._waiting), len(self._sent)):
                changed = time.monotonic()
            time.sleep(min(2.0, 0.05 + (time.monotonic() - changed) / 10))

    def _submit(self, room: int) -> None:
        for _ in range(min(room, len(self._waiting))):
            item = self._waiting[0]
            try:
                self._sent[self._create(item)] = item
            except (RequestError, ServerError) as error:
                if isinstance(error, ServerError) and error.status == 429:
                    return
                if isinstance(error, ServerError) and error.status not in (409, 413):
                    raise
                self._folder.fail(item, "invalid_request", str(error))
                self._bars.finish(item)
            self._waiting.popleft()

    def _create(self, item: Item) -> str:
        """The key finds the job again after either side has restarted. One that has failed is passed over."""
        key = short_digest(f"{self._folder.path.resolve()} {item.output} {item.digest} {item.settings['priority']}", 40)
        for attempt in itertools.count():
            video = self._client.create(idempotency_key=f"batch-{key}-{attempt}", **item.settings)
            if video.status not in ("failed", "cancelled"):
                break
        return video.id

    def _collect(self) -> int:
        """Fetch what has finished, and count what is still queued."""
        queued = 0
        for job_id, item in list(self._sent.items()):
            try:
                video = self._client.get(job_id)
                if video.status == "queued":
                    queued += 1
                elif video.status == "in_progress":
                    self._bars.advance(item, video.stage or "starting", video.progress / 100)
                elif video.status == "completed":
                    self._client.download(video, self._folder.staging(item))
                    self._folder.complete(item, video.report or {}, video_id=job_id)
                else:
                    self._folder.fail(
                        item,
                        *(
                            (video.error.code, video.error.message)
                            if video.error
                            else ("cancelled", "it was cancelled")
                        ),
                    )
                if video.completed_at is None:
                    continue
            except ServerError as error:
                if error.status != 404:
                    raise
                self._folder.fail(item, "not_found", f"the server no longer has it: {error}")
            del self._sent[job_id]
            self._bars.finish(item)
        return queued
