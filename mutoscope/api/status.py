"""Routes about the deployment itself."""

from typing import Any

from fastapi import APIRouter, HTTPException

from mutoscope.api.admission import Admission
from mutoscope.scheduler.backend import Backend


def status_routes(backend: Backend, admission: Admission) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/readyz")
    def readyz() -> dict[str, str]:
        if not any(worker.state == "ready" for worker in backend.workers.alive()):
            raise HTTPException(503, "no worker has its model loaded yet")
        return {"status": "ready"}

    @router.get("/v1/models")
    def models() -> dict[str, Any]:
        common = {"object": "model", "created": 0, "owned_by": "mutoscope"}
        return {
            "object": "list",
            "data": [{"id": spec.name, **common, **spec.summary()} for spec in admission.models()],
        }

    @router.get("/v1/workers")
    def workers() -> dict[str, Any]:
        fields = ("id", "host", "pid", "device", "model", "video_id", "state")
        return {"object": "list", "data": [{f: getattr(row, f) for f in fields} for row in backend.workers.alive()]}

    return router
