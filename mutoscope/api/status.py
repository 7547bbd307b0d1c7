"""Routes about the deployment itself."""

from dataclasses import asdict, replace
from typing import Any

from fastapi import APIRouter, HTTPException
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from mutoscope.api.catalogue import Catalogue
from mutoscope.api.metrics import Metrics
from mutoscope.models.spec import ModelSpec
from mutoscope.scheduler.backend import Backend


def status_routes(backend: Backend, catalogue: Catalogue) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/readyz")
    def readyz() -> dict[str, str]:
        if not any(worker.state == "ready" for worker in backend.workers.alive()):
            raise HTTPException(503, "no worker is ready: none has its model loaded, or all are failing")
        return {"status": "ready"}

    @router.get("/v1/models")
    def models() -> dict[str, Any]:
        return {"object": "list", "data": [_model_object(spec) for spec in catalogue.models()]}

    @router.get("/v1/workers")
    def workers() -> dict[str, Any]:
        return {"object": "list", "data": [worker._asdict() for worker in backend.workers.alive()]}

    @router.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> PlainTextResponse:
        return PlainTextResponse(generate_latest(Metrics(backend, catalogue)), media_type=CONTENT_TYPE_LATEST)

    return router


def _model_object(spec: ModelSpec) -> dict[str, Any]:
    return {
        "id": spec.name,
        "object": "model",
        "created": 0,
        "owned_by": "mutoscope",
        **spec.summary(),
        "_spec": _for_planning(spec),
    }


def _for_planning(spec: ModelSpec) -> dict[str, Any]:
    """What `batch --server` checks its rows against, without this machine's paths."""
    return asdict(replace(spec, source="", loras=(), weights=None))
