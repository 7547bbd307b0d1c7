"""One claim on one job, from the first step to the stored MP4."""

import logging
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy.exc import SQLAlchemyError

from mutoscope.engine import Engine
from mutoscope.errors import ModelError, RenderError, RequestError, explain
from mutoscope.events import Event, Frames, Pixels, Progress
from mutoscope.extend.run import Enough, Origin, Run
from mutoscope.media.images import read_image
from mutoscope.media.joining import joining
from mutoscope.media.mp4 import Write, mp4_writer, record
from mutoscope.media.source import probe
from mutoscope.media.stills import encode
from mutoscope.models.lora_folder import find_lora
from mutoscope.request import IMAGES, ResolvedRequest
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.jobs import Job, describe_output
from mutoscope.scheduler.storage import StoredClips, attempt_key
from mutoscope.worker.broadcast import Broadcast, dial_back

log = logging.getLogger(__name__)
_WRITE_INTERVAL = 0.05  # steps quicker than this share a write
_LIVE_WRITE_INTERVAL = 1.0  # a stream's stop comes by its link, not through the database
_PREVIEW_INTERVAL = 0.5


class _Lost(Exception):
    """The job was cancelled, or given to another worker."""


class Attempt:
    def __init__(self, backend: Backend, engine: Engine, job: Job, scratch: Path) -> None:
        self._backend, self._engine, self._job, self._scratch = backend, engine, job, scratch
        self._clips = StoredClips(backend.storage, job.id)
        self._progress = Progress("encoding", 0)
        self._written, self._previewed = 0.0, time.monotonic()
        self._last: Pixels | None = None

    def run(self) -> tuple[str, str] | None:
        """The code and message of a failure, which the caller has yet to record."""
        job, failure = self._job, None
        log.info("%s started, attempt %d", job.id, job.attempts)
        try:
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                report, output = self._render(Path(folder, "video.mp4"))
        except _Lost:
            log.info("%s is no longer this worker's", job.id)
        except Exception as error:
            if not isinstance(error, RenderError | RequestError | ModelError | OSError):
                log.exception("%s raised an unexpected error", job.id)
            failure = explain(error)
        else:
            if self._backend.jobs.complete(job, report, output=output):
                return None
        with suppress(OSError):
            self._backend.storage.remove(attempt_key(job))
        return failure

    def tidy(self) -> None:
        """Once the job has ended, its saved clips and what earlier attempts left are of no use."""
        job, storage = self._backend.jobs.get(self._job.id), self._backend.storage
        with suppress(OSError):
            if job is None:
                storage.remove(self._job.id)
            elif job.completed_at:
                for key in (self._clips.key, *(f"{job.id}/{token}" for token in range(1, job.token))):
                    storage.remove(key)

    def _render(self, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        job, storage, request = self._job, self._backend.storage, self._request()
        size, run, output, live = (request.width, request.height), Run(), job.output, None
        with ExitStack() as stack:
            writer: AbstractContextManager[Write]
            if job.stream:
                live = stack.enter_context(dial_back(job, lambda: self._advance(self._progress)))
                writer, run = live.writer(path, size, request.fps), Run(steer=live.steer)
            elif job.origin:
                seconds = self._backend.settings.upload_decode_seconds
                source = probe(stack.enter_context(storage.as_file(f"{job.id}/source")), seconds)
                lossless = storage.find(f"{job.id}/source.png")
                last = np.asarray(read_image(lossless, "video")) if lossless else source.last_frame(seconds)
                writer = joining(path, source, last, job.origin["added"], size, request.fps)
                run = Run(Origin(last, job.origin["prompt"], job.origin["anchor"]))
            else:
                writer = mp4_writer(path, size, request.fps)
            if not live:
                run = run._replace(store=self._clips, on_sketch=self._preview)
            report = record(self._watched(self._engine._start(request, run), live), writer, self._advance)
        if self._last is None:  # a stream that was stopped before its first frame
            self._backend.jobs.cancel(job.id)
            raise _Lost
        if live:
            output = describe_output(size, report["frames"], report["frames"] / request.fps)
        storage.put(attempt_key(job, path.name), path)
        storage.put(attempt_key(job, "last.png"), encode(self._last, "PNG", compress_level=1))
        return report, output

    def _watched(self, events: Generator[Event, None, None], live: Broadcast | None) -> Generator[Event, None, None]:
        with closing(events):
            for event in events:
                if isinstance(event, Frames):
                    self._last = event.frames[-1]
                yield event
                if live and isinstance(event, Progress):
                    live.listen()
                    if live.stopped:
                        yield events.throw(Enough())
                        return

    def _request(self) -> ResolvedRequest:
        job = self._job
        images = {field: self._backend.storage.read(f"{job.id}/{field}") for field in IMAGES if job.request.get(field)}
        request = ResolvedRequest.model_validate(job.request | images)
        for lora in request.lora:  # the engine would also take a path
            find_lora(lora.name, self._backend.settings.lora_dir, paths=False)
        return request

    def _advance(self, progress: Progress) -> None:
        self._progress = progress
        if time.monotonic() - self._written >= (_LIVE_WRITE_INTERVAL if self._job.stream else _WRITE_INTERVAL):
            try:
                if not self._backend.jobs.advance(self._job, progress.stage, min(99, int(100 * progress.fraction))):
                    raise _Lost
            except SQLAlchemyError as error:  # the render is worth more than its progress figure
                log.warning("%s goes on without the database: %s", self._job.id, str(error).partition("\n")[0])
            self._written = time.monotonic()

    def _preview(self, sketch: Callable[[], Pixels]) -> None:
        if time.monotonic() - self._previewed >= _PREVIEW_INTERVAL:
            with suppress(OSError):
                self._backend.storage.put(attempt_key(self._job, "preview.jpg"), encode(sketch(), "JPEG", quality=90))
            self._previewed = time.monotonic()
