"""One claim on one job, from the first step to the stored MP4."""

import logging
import tempfile
import time
from pathlib import Path
from typing import Any

from mutoscope.engine import Engine
from mutoscope.errors import ModelError, RenderError, RequestError
from mutoscope.events import Progress
from mutoscope.media.mp4 import record
from mutoscope.models.loras import find_lora
from mutoscope.request import IMAGES, ResolvedRequest
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.jobs import Job
from mutoscope.scheduler.storage import attempt_key

log = logging.getLogger(__name__)
_WRITE_INTERVAL = 0.05  # steps quicker than this share a write


class _Lost(Exception):
    """The job was cancelled, or given to another worker."""


class Attempt:
    def __init__(self, backend: Backend, engine: Engine, job: Job, scratch: Path) -> None:
        self._backend, self._engine, self._job, self._scratch = backend, engine, job, scratch
        self._written = 0.0

    def run(self) -> None:
        job, jobs = self._job, self._backend.jobs
        log.info("%s started, attempt %d", job.id, job.attempts)
        try:
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                report = self._render(Path(folder))
        except _Lost:
            log.info("%s is no longer this worker's", job.id)
        except Exception as error:
            expected = isinstance(error, RenderError | RequestError | ModelError | OSError)
            log.error("%s failed: %s", job.id, error, exc_info=not expected)
            jobs.fail(job, *_explain(error))
        else:
            if jobs.complete(job, report):
                log.info("%s completed", job.id)
                return
        self._backend.storage.remove(attempt_key(job))

    def _render(self, folder: Path) -> dict[str, Any]:
        request = self._request()
        path = folder / "video.mp4"
        report = record(
            self._engine.generate(request), path, (request.width, request.height), request.fps, self._advance
        )
        with path.open("rb") as file:
            self._backend.storage.put(attempt_key(self._job, path.name), file)
        return report

    def _request(self) -> ResolvedRequest:
        job = self._job
        images = {field: self._backend.storage.read(f"{job.id}/{field}") for field in IMAGES if job.request.get(field)}
        request = ResolvedRequest.model_validate(job.request | images)
        for lora in request.lora:  # the engine would also take a path
            find_lora(lora.name, self._backend.settings.lora_dir, paths=False)
        return request

    def _advance(self, progress: Progress) -> None:
        if time.monotonic() - self._written >= _WRITE_INTERVAL:
            if not self._backend.jobs.advance(self._job, progress.stage, min(99, int(100 * progress.fraction))):
                raise _Lost
            self._written = time.monotonic()


def _explain(error: Exception) -> tuple[str, str]:
    if isinstance(error, RenderError):
        return error.code, str(error)
    if isinstance(error, RequestError):
        return "invalid_request", str(error)
    if isinstance(error, OSError):
        return "storage_failed", f"cannot write the video: {error.strerror or error}"
    return "render_failed", f"{type(error).__name__}: {error}"[:1000]
