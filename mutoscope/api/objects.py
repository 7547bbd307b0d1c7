"""What the routes answer with."""

from typing import Any, Literal

from pydantic import BaseModel

from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.jobs import Job


class JobError(BaseModel):
    code: str
    message: str


class VideoObject(BaseModel):
    id: str
    object: Literal["video"] = "video"
    status: Literal["queued", "in_progress", "completed", "failed", "cancelled"]
    progress: int
    created_at: int
    completed_at: int | None
    expires_at: int | None
    model: str
    prompt: str
    size: str
    seconds: str
    error: JobError | None
    seed: int
    stage: str | None
    queue_position: int | None
    eta_seconds: float | None
    report: dict[str, Any] | None


class VideoList(BaseModel):
    object: Literal["list"] = "list"
    data: list[VideoObject]
    first_id: str | None
    last_id: str | None
    has_more: bool


def video_object(backend: Backend, job: Job) -> VideoObject:
    return VideoObject(
        **{name: getattr(job, name) for name in ("id", "status", "progress", "model", "error", "stage", "report")},
        **{name: job.request[name] for name in ("prompt", "size", "seed")},
        seconds=f"{job.request['seconds']:.10g}",
        created_at=int(job.created_at),
        completed_at=job.completed_at and int(job.completed_at),
        expires_at=None,
        queue_position=backend.jobs.position(job) if job.status == "queued" else None,
        eta_seconds=None,
    )
