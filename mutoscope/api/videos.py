"""The /v1/videos routes."""

from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse

from mutoscope.api.admission import Admission
from mutoscope.api.bodies import read_fields
from mutoscope.api.objects import VideoList, VideoObject, video_object
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.jobs import Job
from mutoscope.scheduler.storage import attempt_key

_SCHEMA = {"schema": {"$ref": "#/components/schemas/VideoRequest"}}
_BODY = {"requestBody": {"required": True, "content": {"application/json": _SCHEMA, "multipart/form-data": _SCHEMA}}}


def video_routes(backend: Backend, admission: Admission) -> APIRouter:
    router = APIRouter(prefix="/v1/videos")

    def find(video_id: str) -> Job:
        if job := backend.jobs.get(video_id):
            return job
        raise HTTPException(404, f"there is no video {video_id[:80]!r}")

    @router.post("", openapi_extra=_BODY)
    async def create(request: Request) -> VideoObject:
        fields = await read_fields(request, backend.settings.max_body_bytes)
        return await run_in_threadpool(lambda: video_object(backend, admission.submit(fields)))

    @router.get("")
    def list_videos(
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> VideoList:
        jobs = backend.jobs.page(find(after) if after else None, limit + 1, order == "asc")
        data = [video_object(backend, job) for job in jobs[:limit]]
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return VideoList(data=data, first_id=first, last_id=last, has_more=len(jobs) > limit)

    @router.get("/{video_id}")
    def retrieve(video_id: str, response: Response) -> VideoObject:
        response.headers["openai-poll-after-ms"] = "500"
        return video_object(backend, find(video_id))

    @router.get("/{video_id}/content", response_class=FileResponse)
    def content(video_id: str, variant: Literal["video"] = "video") -> Response:
        job = find(video_id)
        if job.status != "completed":
            raise HTTPException(404, f"{job.id} has no {variant}: its status is {job.status}")
        return FileResponse(str(backend.storage.local_path(attempt_key(job, "video.mp4"))), media_type="video/mp4")

    return router
