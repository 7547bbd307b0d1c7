"""The /v1/videos routes."""

import functools
import logging
from typing import Annotated, Any, Literal

from anyio import CapacityLimiter, Semaphore, to_thread
from fastapi import APIRouter, Header, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from sqlalchemy.exc import OperationalError

from mutoscope.api.admission import Admission
from mutoscope.api.bodies import Body, read_fields, spooled
from mutoscope.api.content import MEDIA_TYPES, Variant, content
from mutoscope.api.drafts import Kind
from mutoscope.api.presenter import Presenter
from mutoscope.models.hub import first_line
from mutoscope.objects import VideoDeleted, VideoList, VideoObject
from mutoscope.request import FILES
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.records import Job

log = logging.getLogger(__name__)
IdempotencyKey = Annotated[str | None, Header(min_length=1, max_length=255, pattern="^[ -~]*$")]
_MAY_HOLD_FILES = {*FILES, "shots", "video", "from"}


def _body(schema: str) -> dict[str, Any]:
    body = {"schema": {"$ref": f"#/components/schemas/{schema}"}}
    kinds = {"application/json": body, "multipart/form-data": body}
    return {"requestBody": {"required": True, "content": kinds}}


def video_routes(backend: Backend, admission: Admission) -> APIRouter:
    router = APIRouter(prefix="/v1/videos")
    present = Presenter(backend)
    # Work that waits on the storage has threads of its own, so that a silent store stops no poll or plain submit.
    storage_threads = CapacityLimiter(32)
    upload_threads = CapacityLimiter(4)  # few, since each decodes a picture or a video
    large_bodies = Semaphore(2)  # in memory at once

    def find(video_id: str, deleted_too: bool = False) -> Job:
        job = backend.jobs.get(video_id, deleted_too)
        if job is None:
            raise HTTPException(404, f"there is no video {video_id[:80]!r}")
        return job

    async def admit(request: Request, key: str | None, kind: Kind) -> VideoObject:
        async with spooled(request) as body:
            if not body.is_large:
                return await submit(body, key, kind)
            async with large_bodies:
                return await submit(body, key, kind)

    async def submit(body: Body, key: str | None, kind: Kind) -> VideoObject:
        fields = await read_fields(body)
        threads = upload_threads if fields.keys() & _MAY_HOLD_FILES else None
        return await to_thread.run_sync(lambda: present(*admission.submit(fields, key, kind)), limiter=threads)

    @router.post("", openapi_extra=_body("VideoRequest"))
    async def create(request: Request, idempotency_key: IdempotencyKey = None) -> VideoObject:
        return await admit(request, idempotency_key, "video")

    @router.post("/extensions", openapi_extra=_body("ExtensionRequest"))
    async def extend(request: Request, idempotency_key: IdempotencyKey = None) -> VideoObject:
        return await admit(request, idempotency_key, "extension")

    @router.get("")
    def list_videos(
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
        status: Literal["queued", "in_progress", "completed", "failed", "cancelled"] | None = None,
    ) -> VideoList:
        # A client that deletes as it pages names a deleted video.
        cursor = find(after, deleted_too=True) if after else None
        jobs = backend.jobs.page(cursor, limit + 1, order == "asc", status)
        data = [present(job) for job in jobs[:limit]]
        if not data:
            return VideoList(data=[], first_id=None, last_id=None, has_more=False)
        return VideoList(data=data, first_id=data[0].id, last_id=data[-1].id, has_more=len(jobs) > limit)

    @router.get("/{video_id}")
    def retrieve(video_id: str, response: Response) -> VideoObject:
        response.headers["openai-poll-after-ms"] = "500"
        return present(find(video_id))

    @router.post("/{video_id}/cancel")
    def cancel(video_id: str) -> VideoObject:
        """A job that has ended stays as it is."""
        backend.jobs.cancel(find(video_id).id)
        return present(find(video_id))

    @router.delete("/{video_id}")
    async def delete(video_id: str) -> VideoDeleted:
        job = await run_in_threadpool(find, video_id)
        await to_thread.run_sync(_delete, backend, job, limiter=storage_threads)
        log.info("%s deleted", video_id)
        return VideoDeleted(id=video_id)

    file: dict[str, Any] = {"content": {kind: {} for kind in MEDIA_TYPES.values()}}

    @router.head("/{video_id}/content", include_in_schema=False)
    @router.get("/{video_id}/content", response_class=Response, responses={200: file, 206: file})
    async def download(video_id: str, request: Request, variant: Variant = "video") -> Response:
        job = await run_in_threadpool(find, video_id)
        range_header = request.headers.get("range")
        head = request.method == "HEAD"
        respond = functools.partial(content, backend.storage, job, variant, range_header, head, storage_threads)
        return await to_thread.run_sync(respond, limiter=storage_threads)

    return router


def _delete(backend: Backend, job: Job) -> None:
    try:
        backend.jobs.delete(job.id)
    except OperationalError as error:
        if "disk" not in str(error.orig) or not job.completed_at:
            raise
        backend.storage.remove(job.id)  # SQLite needs room even to record that there is more
        backend.jobs.delete(job.id)
    try:
        backend.storage.remove(job.id)
    except OSError as error:
        log.error("%s is deleted, but its files remain: %s", job.id, first_line(error))
        message = f"{job.id} is no longer served, but the storage still has its files; the server keeps trying"
        raise HTTPException(503, message, {"x-should-retry": "false"}) from None
