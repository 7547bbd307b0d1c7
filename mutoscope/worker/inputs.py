"""What a job is made from, out of its row and the storage."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from mutoscope.extend.origin import Continuation, Origin
from mutoscope.media.images import read_image
from mutoscope.media.source import probe
from mutoscope.models.lora_folder import find_lora
from mutoscope.models.plan import context_frames
from mutoscope.models.spec import ModelSpec
from mutoscope.request import ResolvedRequest
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.records import Job
from mutoscope.values import File


def stored_request(job: Job) -> ResolvedRequest:
    """With digests in place of its files."""
    return ResolvedRequest.model_validate(job.request)


@contextmanager
def job_request(backend: Backend, job: Job) -> Iterator[ResolvedRequest]:
    """With its images as bytes, and its videos as files that last as long as the block."""
    request = stored_request(job)
    for lora in request.lora:  # the engine would also take a path
        find_lora(lora.name, backend.settings.lora_dir, paths=False)
    files: dict[str, File] = {name: backend.storage.read(f"{job.id}/{name}") for name in request._images()}
    with ExitStack() as stack:
        for name in request._videos():
            files[name] = stack.enter_context(backend.storage.as_file(f"{job.id}/{name}"))
        yield request._with_inputs(files)


@contextmanager
def job_continuation(backend: Backend, job: Job, spec: ModelSpec) -> Iterator[Continuation | None]:
    """The video that the job extends, if it extends one."""
    if not job.origin:
        yield None
        return
    request = stored_request(job)
    seconds = backend.settings.upload_decode_seconds
    with backend.storage.as_file(f"{job.id}/source") as path:
        source = probe(path, seconds)
        frames = source.last_frames(context_frames(spec, request), seconds, request.fps)
        lossless = backend.storage.find(f"{job.id}/source.png")
        if lossless:
            frames[-1] = np.asarray(read_image(lossless, "video"))
        origin = Origin(frames, job.origin["prompt"], job.origin.get("anchor"))
        yield Continuation(source, job.origin["added"], origin)
