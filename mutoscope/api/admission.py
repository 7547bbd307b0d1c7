"""From a client's fields to a committed job."""

import hashlib
import json
import logging
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy.exc import IntegrityError
from starlette.exceptions import HTTPException

from mutoscope.api.bodies import upload
from mutoscope.api.catalogue import Catalogue
from mutoscope.errors import RequestError
from mutoscope.media.source import probe
from mutoscope.models.extension import resolve_extension
from mutoscope.models.lora_folder import find_lora
from mutoscope.models.resolve import resolve
from mutoscope.request import IMAGES, ResolvedRequest, VideoRequest, parse_request
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.jobs import Job, describe_output, new_id
from mutoscope.scheduler.storage import attempt_key

log = logging.getLogger(__name__)
Files = dict[str, bytes | Path]


class Admitted(NamedTuple):
    job: Job
    position: int | None = None  # in the queue, where it is known already


class Admission:
    def __init__(self, backend: Backend, catalogue: Catalogue) -> None:
        self._backend, self._catalogue, self._settings = backend, catalogue, backend.settings

    def submit(self, fields: dict[str, Any], key: str | None = None, extension: bool = False) -> Admitted:
        """With an idempotency key that has been seen, the job that it made."""
        columns = {}
        if key is not None:
            text = json.dumps(
                [extension, fields], sort_keys=True, default=lambda data: hashlib.sha256(data).hexdigest()
            )
            columns = {"idempotency_key": key, "body_digest": hashlib.sha256(text.encode()).hexdigest()}
            if job := self._backend.jobs.by_key(key):
                return _replayed(job, columns["body_digest"])
        try:
            if extension:
                return self._extension(fields, columns)
            request, files = _parse(fields)
            return self._commit(resolve(self._catalogue.find(request.model), request), files, columns)
        except IntegrityError:  # the same key, at the same moment
            return _replayed(self._backend.jobs.by_key(str(key)), columns["body_digest"])

    def stream(self, fields: dict[str, Any], link: dict[str, str]) -> Admitted:
        request, files = _parse(fields)
        spec = self._catalogue.find(request.model)
        if spec.endless and not (request.seconds or request.num_frames):
            request = request.model_copy(update={"seconds": self._settings.max_stream_seconds})
        return self._commit(resolve(spec, request), files, {"stream": link})

    def _extension(self, fields: dict[str, Any], columns: dict[str, Any]) -> Admitted:
        video, storage = fields.get("video"), self._backend.storage
        request, files = _parse({name: value for name, value in fields.items() if name != "video"})
        origin: dict[str, Any] = {"prompt": None}
        with ExitStack() as stack:
            if isinstance(video, dict) or (isinstance(video, str) and video.startswith("video_")):
                parent = self._finished(str(video.get("id")) if isinstance(video, dict) else video)
                request = _inherit(request, parent)
                origin = {"prompt": [parent.request["prompt"], *parent.request["prompts"]][-1]}
                path = stack.enter_context(storage.as_file(attempt_key(parent, "video.mp4")))
                files["source.png"] = storage.read(attempt_key(parent, "last.png"))
            elif video is None:
                raise RequestError('is required: an upload, or {"id": "video_..."}', "video")
            else:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "upload")
                path.write_bytes(upload(video, "video"))
            spec, source = self._catalogue.find(request.model), probe(path, self._settings.upload_decode_seconds)
            resolved, added = resolve_extension(spec, request, source)
            output = describe_output(source.size, source.frames + added, source.seconds + float(added / source.rate))
            # The job gets its own copy, so that deleting the original cannot break it.
            return self._commit(
                resolved, files | {"source": path}, columns | {"origin": origin | {"added": added}, "output": output}
            )

    def _finished(self, job_id: str) -> Job:
        if (job := self._backend.jobs.get(job_id)) is None:
            raise HTTPException(404, f"there is no video {job_id[:80]!r}")
        if job.status != "completed":
            raise RequestError(f"{job.id} cannot be extended: its status is {job.status}", "video")
        return job

    def _commit(self, request: ResolvedRequest, files: Files, columns: dict[str, Any]) -> Admitted:
        backend, job_id = self._backend, new_id()
        self._check_limits(request, columns)
        ahead, behind = backend.jobs.depth(request.model, request.priority)
        if ahead + behind >= self._settings.max_queue:
            full = f"the queue is full, at {self._settings.max_queue} jobs; try again when some have finished"
            raise HTTPException(429, full, {"retry-after": "1"})
        try:
            for name, content in files.items():
                backend.storage.put(f"{job_id}/{name}", content)
            job = backend.jobs.add(job_id, request, **columns)
        except (OSError, IntegrityError):  # after any other error, the job may have been committed
            with suppress(OSError):
                backend.storage.remove(job_id)
            raise
        backend.bell.ring(request.model)
        log.info("%s queued for %s", job.id, job.model)
        return Admitted(job, ahead + 1)

    def _check_limits(self, request: ResolvedRequest, columns: dict[str, Any]) -> None:
        settings, output = self._settings, columns.get("output", {"seconds": request.seconds})
        for lora in request.lora:
            find_lora(lora.name, settings.lora_dir, paths=False)
        limits: list[tuple[str, float, float, str]] = [
            ("prompt", len(request.prompt), settings.max_prompt_chars, "characters"),
            ("prompts", max(map(len, request.prompts), default=0), settings.max_prompt_chars, "characters"),
            ("negative_prompt", len(request.negative_prompt), settings.max_prompt_chars, "characters"),
            ("size", request.width * request.height, settings.max_pixels, "pixels"),
            ("num_inference_steps", request.num_inference_steps, settings.max_steps, "steps"),
        ]
        # A length is rounded to whole frames, which must not take it over the limit.
        seconds = output["seconds"] - 0.5 / request.fps
        longest = settings.max_stream_seconds if "stream" in columns else settings.max_seconds
        limits.append(("seconds", output["seconds"] if seconds > longest else 0, longest, "seconds"))
        if "stream" not in columns:
            limits.append(("num_frames", request.num_frames, settings.max_frames, "frames"))
        for field, amount, limit, unit in limits:
            if amount > limit:
                raise RequestError(f"this server takes at most {limit:.10g} {unit}, not {amount:.10g}", field)


def _parse(fields: dict[str, Any]) -> tuple[VideoRequest, Files]:
    files: Files = {field: upload(fields[field], field) for field in IMAGES if fields.get(field) is not None}
    return parse_request(fields | files), files


def _inherit(request: VideoRequest, parent: Job) -> VideoRequest:
    """A job is continued by its own model, at its own size and rate, unless the request says otherwise."""
    if request.model not in (None, parent.model):
        return request
    size = request.size or (None if request.width else parent.request["size"])
    return request.model_copy(update={"model": parent.model, "size": size, "fps": request.fps or parent.request["fps"]})


def _replayed(job: Job | None, digest: str) -> Admitted:
    if job is None or job.body_digest != digest:
        raise HTTPException(409, "this Idempotency-Key was used for a different request", {"x-should-retry": "false"})
    return Admitted(job)
