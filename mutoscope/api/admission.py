"""From a client's fields to a committed job."""

import hashlib
import json
import logging
import math
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy.exc import IntegrityError
from starlette.exceptions import HTTPException

from mutoscope.api.callers import Caller
from mutoscope.api.catalogue import Catalogue
from mutoscope.api.drafts import Drafts, Files, Kind
from mutoscope.errors import RequestError
from mutoscope.models.lora_folder import find_lora
from mutoscope.request import VIDEOS, ResolvedRequest
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.jobs import Job, describe_output, new_id

log = logging.getLogger(__name__)
_STORED_LABELS = {"video": False, "extension": True}  # as in the digests of version 1


class Admitted(NamedTuple):
    job: Job
    position: int | None = None  # in the queue, where it is known already


class Admission:
    def __init__(self, backend: Backend, catalogue: Catalogue) -> None:
        self._backend = backend
        self._drafts = Drafts(backend, catalogue)
        self._settings = backend.settings

    def submit(self, fields: dict[str, Any], key: str | None = None, kind: Kind = "video") -> Admitted:
        """With an idempotency key that has been seen, the job that it made."""
        columns = {}
        if key is not None:
            columns = {"idempotency_key": key, "body_digest": _digest(kind, fields)}
            earlier = self._backend.jobs.by_key(key)
            if earlier:
                return _replayed(earlier, columns["body_digest"])
        try:
            with self._drafts.draft(kind, fields, self._job) as draft:
                return self._commit(draft.request, draft.files, columns | draft.columns)
        except IntegrityError:  # the same key, at the same moment
            return _replayed(self._backend.jobs.by_key(str(key)), columns["body_digest"])

    def stream(self, fields: dict[str, Any], link: dict[str, str], caller: Caller | None = None) -> Admitted:
        with self._drafts.draft("stream", fields, self._job) as draft:
            return self._commit(draft.request, draft.files, {"stream": link})

    def _job(self, job_id: str) -> Job:
        job = self._backend.jobs.get(job_id)
        if job is None:
            raise HTTPException(404, f"there is no video {job_id[:80]!r}")
        return job

    def _commit(self, request: ResolvedRequest, files: Files, columns: dict[str, Any]) -> Admitted:
        backend = self._backend
        job_id = new_id()
        self._check_limits(request, columns)
        if backend.jobs.depth(request.model) >= self._settings.max_queue:
            full = f"the queue is full, at {self._settings.max_queue} jobs; try again when some have finished"
            raise HTTPException(429, full, {"retry-after": "1"})
        if files:
            backend.jobs.reserve(job_id)
        try:
            for name, content in files.items():
                backend.storage.put(f"{job_id}/{name}", content)
            job = backend.jobs.add(job_id, request, reserved=bool(files), **columns)
        except (OSError, IntegrityError):  # after any other error, the job may have been committed
            with suppress(OSError):  # the reaper tries again
                backend.storage.remove(job_id)
            raise
        backend.bell.ring(request.model)
        log.info("%s queued for %s", job.id, job.model)
        return Admitted(job, backend.jobs.position(job))

    def _check_limits(self, request: ResolvedRequest, columns: dict[str, Any]) -> None:
        settings = self._settings
        # An extension's has the size and rate of its source, and not of what the model renders.
        own_output = describe_output((request.width, request.height), request.num_frames, request.seconds)
        output = columns.get("output", own_output)
        output_pixels = math.prod(map(int, output["size"].split("x")))
        for lora in request.lora:
            find_lora(lora.name, settings.lora_dir, paths=False)
        limits: list[tuple[str, float, float, str]] = [
            ("prompt", len(request.prompt), settings.max_prompt_chars, "characters"),
            ("prompts", max(map(len, request.prompts), default=0), settings.max_prompt_chars, "characters"),
            *(("shots", len(shot.prompt), settings.max_prompt_chars, "characters") for shot in request.shots or ()),
            ("negative_prompt", len(request.negative_prompt), settings.max_prompt_chars, "characters"),
            ("size", request.width * request.height, settings.max_pixels, "pixels"),
            ("video", output_pixels, settings.max_pixels, "pixels"),
            ("num_inference_steps", request.num_inference_steps, settings.max_steps, "steps"),
        ]
        longest = settings.max_stream_seconds if "stream" in columns else settings.max_seconds
        if output["seconds"] - 0.5 / request.fps > longest:  # rounding to whole frames must not take it over
            limits.append(("seconds", output["seconds"], longest, "seconds"))
        if "stream" not in columns:
            limits.append(("num_frames", max(request.num_frames, output["frames"]), settings.max_frames, "frames"))
        for field, amount, limit, unit in limits:
            if amount > limit:
                raise RequestError(f"this server takes at most {limit:.10g} {unit}, not {amount:.10g}", field)


def _digest(kind: Kind, fields: dict[str, Any]) -> str:
    label = _STORED_LABELS.get(kind, kind)
    digest = hashlib.sha256()
    for piece in _json_pieces(label, fields):
        digest.update(piece.encode())
    return digest.hexdigest()


def _json_pieces(label: bool | str, fields: dict[str, Any]) -> Iterator[str]:
    """The JSON of both. A video's data URL is written a piece at a time, so that it holds up no other thread."""
    encoder = json.JSONEncoder(sort_keys=True, default=lambda data: hashlib.sha256(data).hexdigest())
    videos = [name for name in sorted(("video", *VIDEOS)) if isinstance(fields.get(name), str)]
    marker = secrets.token_hex(16)
    first, *rest = encoder.encode([label, fields | dict.fromkeys(videos, marker)]).split(marker)
    yield first
    for name, after in zip(videos, rest, strict=True):
        for at in range(0, len(fields[name]), 2**20):
            yield json.dumps(fields[name][at : at + 2**20])[1:-1]
        yield after


def _replayed(job: Job | None, digest: str) -> Admitted:
    if job is None or job.body_digest != digest:
        raise HTTPException(409, "this Idempotency-Key was used for a different request", {"x-should-retry": "false"})
    return Admitted(job)
