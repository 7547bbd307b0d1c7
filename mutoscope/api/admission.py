"""From a client's fields to a committed job."""

import hashlib
import json
import logging
import math
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from sqlalchemy.exc import IntegrityError
from starlette.exceptions import HTTPException

from mutoscope.api.catalogue import Catalogue
from mutoscope.api.uploads import parse_uploaded, upload
from mutoscope.errors import RequestError
from mutoscope.media.source import probe
from mutoscope.models.extension import last_prompt, resolve_extension
from mutoscope.models.lora_folder import find_lora
from mutoscope.models.resolve import resolve
from mutoscope.request import ResolvedRequest, VideoRequest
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
        self._backend = backend
        self._catalogue = catalogue
        self._settings = backend.settings

    def submit(self, fields: dict[str, Any], key: str | None = None, extension: bool = False) -> Admitted:
        """With an idempotency key that has been seen, the job that it made."""
        columns = {}
        if key is not None:
            columns = {"idempotency_key": key, "body_digest": _digest(extension, fields)}
            earlier = self._backend.jobs.by_key(key)
            if earlier:
                return _replayed(earlier, columns["body_digest"])
        try:
            if extension:
                return self._extension(fields, columns)
            return self._video(fields, columns)
        except IntegrityError:  # the same key, at the same moment
            return _replayed(self._backend.jobs.by_key(str(key)), columns["body_digest"])

    def stream(self, fields: dict[str, Any], link: dict[str, str]) -> Admitted:
        request = parse_uploaded(fields)
        spec = self._catalogue.find(request.model)
        if spec.endless and not (request.seconds or request.num_frames or request.shots):
            request = request.model_copy(update={"seconds": self._settings.max_stream_seconds})
        return self._commit(resolve(spec, request), {}, {"stream": link})

    def _video(self, fields: dict[str, Any], columns: dict[str, Any]) -> Admitted:
        request = parse_uploaded(_without(fields, "reuse"))
        files: Files = {}
        if fields.get("reuse") is not None:
            earlier = self._job(fields["reuse"])
            if not (request.shots and earlier.request.get("shots")):
                raise RequestError("both this request and the video that it names must have shots", "reuse")
            request = _inherit(request, earlier)
            if request.seed is None:
                request = request.model_copy(update={"seed": earlier.request["seed"]})
            files["reuse"] = earlier.id.encode()
        return self._commit(resolve(self._catalogue.find(request.model), request), files, columns)

    def _extension(self, fields: dict[str, Any], columns: dict[str, Any]) -> Admitted:
        storage = self._backend.storage
        video = fields.get("video")
        request = parse_uploaded(_without(fields, "video"))
        files: Files = {}
        prompt = None
        with ExitStack() as stack:
            if isinstance(video, dict) or (isinstance(video, str) and video.startswith("video_")):
                parent = self._job(video)
                if parent.status != "completed":
                    raise RequestError(f"{parent.id} cannot be extended: its status is {parent.status}", "video")
                request = _inherit(request, parent)
                prompt = last_prompt(parent.request)
                path = stack.enter_context(storage.as_file(attempt_key(parent, "video.mp4")))
                files["source.png"] = storage.read(attempt_key(parent, "last.png"))
            elif video is None:
                raise RequestError('is required: an upload, or {"id": "video_..."}', "video")
            else:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "upload")
                path.write_bytes(upload(video, "video"))
            files["source"] = path  # the job gets its own copy, so that deleting the original cannot break it

            spec = self._catalogue.find(request.model)
            source = probe(path, self._settings.upload_decode_seconds)
            resolved, added = resolve_extension(spec, request, source)
            output = describe_output(source.size, source.frames + added, source.seconds + float(added / source.rate))
            origin = {"prompt": prompt, "added": added}
            return self._commit(resolved, files, columns | {"origin": origin, "output": output})

    def _job(self, reference: Any) -> Job:
        """From an id, or an object that has one."""
        job_id = str(reference.get("id") if isinstance(reference, dict) else reference)
        job = self._backend.jobs.get(job_id)
        if job is None:
            raise HTTPException(404, f"there is no video {job_id[:80]!r}")
        return job

    def _commit(self, request: ResolvedRequest, files: Files, columns: dict[str, Any]) -> Admitted:
        backend = self._backend
        job_id = new_id()
        self._check_limits(request, columns)
        ahead, behind = backend.jobs.depth(request.model, request.priority)
        if ahead + behind >= self._settings.max_queue:
            full = f"the queue is full, at {self._settings.max_queue} jobs; try again when some have finished"
            raise HTTPException(429, full, {"retry-after": "1"})
        files = files | cast(Files, request._images())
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
        return Admitted(job, ahead + 1)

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


def _digest(extension: bool, fields: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for piece in _json_pieces(extension, fields):
        digest.update(piece.encode())
    return digest.hexdigest()


def _json_pieces(extension: bool, fields: dict[str, Any]) -> Iterator[str]:
    """The JSON of both. A video's data URL is written a piece at a time, so that it holds up no other thread."""
    encoder = json.JSONEncoder(sort_keys=True, default=lambda data: hashlib.sha256(data).hexdigest())
    video = fields.get("video")
    if not isinstance(video, str):
        yield encoder.encode([extension, fields])
        return
    marker = secrets.token_hex(16)
    before, _, after = encoder.encode([extension, fields | {"video": marker}]).partition(marker)
    yield before
    for at in range(0, len(video), 2**20):
        yield json.dumps(video[at : at + 2**20])[1:-1]
    yield after


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def _inherit(request: VideoRequest, parent: Job) -> VideoRequest:
    """A job is followed by its own model, at its own size and rate, unless the request says otherwise."""
    if request.model not in (None, parent.model):
        return request
    size = request._size() or parent.request["size"]
    return request.model_copy(update={"model": parent.model, "size": size, "fps": request.fps or parent.request["fps"]})


def _replayed(job: Job | None, digest: str) -> Admitted:
    if job is None or job.body_digest != digest:
        raise HTTPException(409, "this Idempotency-Key was used for a different request", {"x-should-retry": "false"})
    return Admitted(job)
