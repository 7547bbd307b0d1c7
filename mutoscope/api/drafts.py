"""From a client's fields, and the earlier jobs that they name, to what a new job is made of."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from mutoscope.api.catalogue import Catalogue
from mutoscope.api.uploads import parse_uploaded, upload
from mutoscope.errors import RequestError
from mutoscope.media.source import probe
from mutoscope.models.extension import last_prompt, resolve_extension
from mutoscope.models.resolve import resolve
from mutoscope.request import ResolvedRequest, VideoRequest
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.jobs import Job, describe_output
from mutoscope.scheduler.storage import attempt_key

Kind = Literal["video", "extension", "edit", "stream"]
Files = dict[str, bytes | Path]
FindJob = Callable[[str], Job]  # among those that the caller may see


class Draft(NamedTuple):
    request: ResolvedRequest
    files: Files  # to be stored with the job, so that deleting another cannot break it
    columns: dict[str, Any]


class Drafts:
    def __init__(self, backend: Backend, catalogue: Catalogue) -> None:
        self._storage = backend.storage
        self._settings = backend.settings
        self._catalogue = catalogue

    @contextmanager
    def draft(self, kind: Kind, fields: dict[str, Any], find: FindJob) -> Iterator[Draft]:
        """Its files last as long as the block."""
        with ExitStack() as stack:
            if kind == "extension":
                draft = self._extension(fields, find, stack)
            elif kind == "stream":
                draft = self._stream(fields)
            else:
                draft = self._video(fields, find)
            yield draft._replace(files=draft.files | cast(Files, draft.request._inputs()))

    def _stream(self, fields: dict[str, Any]) -> Draft:
        request = parse_uploaded(fields)
        spec = self._catalogue.find(request.model)
        if spec.endless and not (request.seconds or request.num_frames or request.shots):
            request = request.model_copy(update={"seconds": self._settings.max_stream_seconds})
        return Draft(resolve(spec, request), {}, {})

    def _video(self, fields: dict[str, Any], find: FindJob) -> Draft:
        request = parse_uploaded(_without(fields, "reuse"))
        files: Files = {}
        if fields.get("reuse") is not None:
            earlier = find(_id(fields["reuse"]))
            if not (request.shots and earlier.request.get("shots")):
                raise RequestError("both this request and the video that it names must have shots", "reuse")
            request = _inherit(request, earlier)
            if request.seed is None:
                request = request.model_copy(update={"seed": earlier.request["seed"]})
            files["reuse"] = earlier.id.encode()
        return Draft(resolve(self._catalogue.find(request.model), request), files, {})

    def _extension(self, fields: dict[str, Any], find: FindJob, stack: ExitStack) -> Draft:
        video = fields.get("video")
        request = parse_uploaded(_without(fields, "video"))
        files: Files = {}
        prompt = None
        if isinstance(video, dict) or (isinstance(video, str) and video.startswith("video_")):
            parent = find(_id(video))
            if parent.status != "completed":
                raise RequestError(f"{parent.id} cannot be extended: its status is {parent.status}", "video")
            request = _inherit(request, parent)
            prompt = last_prompt(parent.request)
            path = stack.enter_context(self._storage.as_file(attempt_key(parent, "video.mp4")))
            files["source.png"] = self._storage.read(attempt_key(parent, "last.png"))
        elif video is None:
            raise RequestError('is required: an upload, or {"id": "video_..."}', "video")
        else:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "upload")
            path.write_bytes(upload(video, "video"))
        files["source"] = path

        spec = self._catalogue.find(request.model)
        source = probe(path, self._settings.upload_decode_seconds)
        resolved, added = resolve_extension(spec, request, source)
        output = describe_output(source.size, source.frames + added, source.seconds + float(added / source.rate))
        return Draft(resolved, files, {"origin": {"prompt": prompt, "added": added}, "output": output})


def _id(reference: Any) -> str:
    """From an id, or an object that has one."""
    return str(reference.get("id") if isinstance(reference, dict) else reference)


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def _inherit(request: VideoRequest, parent: Job) -> VideoRequest:
    """A job is followed by its own model, at its own size and rate, unless the request says otherwise."""
    if request.model not in (None, parent.model):
        return request
    size = request._size() or parent.request["size"]
    return request.model_copy(update={"model": parent.model, "size": size, "fps": request.fps or parent.request["fps"]})
