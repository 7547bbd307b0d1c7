"""A job's files, as responses."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from fastapi import HTTPException, Response
from fastapi.responses import StreamingResponse

from mutoscope.media import stills
from mutoscope.scheduler.jobs import Job
from mutoscope.scheduler.storage import Storage, attempt_key

Variant = Literal["video", "thumbnail", "spritesheet", "preview"]
MEDIA_TYPES = {"video.mp4": "video/mp4", "thumbnail.webp": "image/webp", "spritesheet.jpg": "image/jpeg"}
_PIECE = 4 * 2**20


def content(storage: Storage, job: Job, variant: Variant, wanted: str | None, head: bool) -> Response:
    """`wanted` is the Range header."""
    if variant == "preview" and job.status == "in_progress":
        if (sketch := storage.find(attempt_key(job, "preview.jpg"))) is None:
            raise HTTPException(404, f"{job.id} has no preview yet")
        return Response(sketch, media_type="image/jpeg", headers={"cache-control": "no-store"})
    if job.status != "completed":
        raise HTTPException(404, f"{job.id} has no {variant}: its status is {job.status}")
    name = next((name for name in MEDIA_TYPES if name.startswith(variant)), "thumbnail.webp")
    key = attempt_key(job, name)
    try:
        still = None if variant == "video" else storage.find(key) or _draw(storage, job, name)
        size = storage.size(key) if still is None else len(still)
    except FileNotFoundError:
        raise HTTPException(404, f"the files of {job.id} are no longer in the storage") from None
    span = parse_range(wanted, size)
    start, end = span or (0, size)

    def pieces() -> Iterator[bytes]:
        for at in () if head else range(start, end, _PIECE):
            stop = min(end, at + _PIECE)
            yield storage.read(key, at, stop) if still is None else still[at:stop]

    headers = {"accept-ranges": "bytes", "content-length": str(end - start), "cache-control": "private, max-age=3600"}
    headers["content-disposition"] = f'inline; filename="{job.id}{name[name.index(".") :]}"'
    if span:
        headers["content-range"] = f"bytes {start}-{end - 1}/{size}"
    return StreamingResponse(pieces(), 206 if span else 200, headers, MEDIA_TYPES[name])


def parse_range(header: str | None, size: int) -> tuple[int, int] | None:
    """One range, its end excluded. Anything else is ignored, as RFC 9110 allows, and the whole file is sent."""
    match = re.fullmatch("bytes=([0-9]{0,18})-([0-9]{0,18})", (header or "").strip())
    if not match or not any(match.groups()) or (all(match.groups()) and int(match[1]) > int(match[2])):
        return None
    first, last = match.groups()
    start, end = (int(first), min(size, int(last or size) + 1)) if first else (max(0, size - int(last)), size)
    if start >= size:
        raise HTTPException(
            416, f"the range lies outside the file's {size} bytes", {"content-range": f"bytes */{size}"}
        )
    return start, end


def _draw(storage: Storage, job: Job, name: str) -> bytes:
    """At the first request for it, so that no GPU waits."""
    width, height = map(int, job.output["size"].split("x"))
    draw = stills.thumbnail if name.startswith("thumbnail") else stills.spritesheet
    with storage.as_file(attempt_key(job, "video.mp4")) as path:
        data = draw(path, (width, height), job.output["frames"])
    with suppress(OSError):
        storage.put(attempt_key(job, name), data)
    return data
