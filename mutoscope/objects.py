"""What the HTTP routes answer with."""

from typing import Any, Literal

from pydantic import BaseModel


class JobError(BaseModel):
    code: str
    message: str


class VideoObject(BaseModel):
    """A job on a server. Times are Unix seconds."""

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


class VideoDeleted(BaseModel):
    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True
