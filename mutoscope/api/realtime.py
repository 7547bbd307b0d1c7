"""The WebSocket routes: the viewer's, and the one that its worker dials back on."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from fastapi.concurrency import run_in_threadpool
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException

from mutoscope.api.admission import Admission
from mutoscope.api.catalogue import Catalogue
from mutoscope.api.errors import CODES
from mutoscope.api.keys import matches
from mutoscope.api.messages import MAX_START_BYTES, Refusal, Start, read
from mutoscope.api.session import Session, Viewer
from mutoscope.errors import RequestError
from mutoscope.scheduler import link
from mutoscope.scheduler.backend import Backend


def realtime_routes(backend: Backend, admission: Admission, catalogue: Catalogue, own_url: str) -> APIRouter:
    """`own_url` is where workers reach this process, which alone holds its viewers."""
    router, settings = APIRouter(), backend.settings
    sessions: dict[str, Session] = {}
    opening = asyncio.Lock()  # a worker may dial back before its session is on the list

    async def first_message(viewer: Viewer) -> Start:
        try:
            async with asyncio.timeout(settings.stream_idle_seconds):
                while (message := await viewer.receive(min(MAX_START_BYTES, settings.max_body_bytes)))[
                    0
                ] == "session.ping":
                    await viewer.send("session.pong")
        except TimeoutError:
            raise Refusal("idle_timeout", f"no session.start came in {settings.stream_idle_seconds:g} s") from None
        if message[0] != "session.start":
            raise Refusal("out_of_order", f"the first message must be session.start, not {message[0]}")
        return read(Start, message[1])

    async def stream(viewer: Viewer) -> dict[str, Any]:
        start = await first_message(viewer)
        way_back = {"url": own_url, "secret": secrets.token_urlsafe(24), "format": start.format}
        async with opening:
            job, position = await run_in_threadpool(admission.stream, start.request_fields(), way_back)
            spec = await run_in_threadpool(catalogue.find, job.model)
            steerable = spec.causal is not None or job.request["num_frames"] > spec.frames
            sessions[job.id] = session = Session(backend, viewer, job, start.streaming_pacing, steerable)
        try:
            with suppress(WebSocketDisconnect):  # the session finds that out, and cleans up
                await viewer.send(
                    "video.start", request_id=job.id, format=start.format, config=job.request, queue_position=position
                )
            return {"request_id": job.id, **await session.run()}
        finally:
            del sessions[job.id]

    @router.websocket("/v1/realtime/video")
    async def realtime(socket: WebSocket) -> None:
        await socket.accept()
        viewer = Viewer(socket)
        try:
            kind, fields = "session.done", await stream(viewer)
        except WebSocketDisconnect:
            return
        except (Refusal, RequestError, HTTPException, SQLAlchemyError, OSError) as error:
            kind, fields = "error", {**_describe(error), "fatal": True}
        with suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
            async with asyncio.timeout(settings.stream_idle_seconds):
                await viewer.send(kind, **fields)
                await socket.close()

    @router.websocket(link.PATH + "/{job_id}")
    async def dial_back(socket: WebSocket, job_id: str) -> None:
        if job_id not in sessions:
            async with opening:
                pass
        session, job = sessions.get(job_id), await run_in_threadpool(backend.jobs.get, job_id)
        given = f"{socket.headers.get(link.SECRET_HEADER)} {socket.headers.get(link.TOKEN_HEADER)}"
        claimed = (
            job
            and job.stream
            and job.status == "in_progress"
            and matches(given, [f"{job.stream['secret']} {job.token}"])
        )
        if not claimed or session is None or session.dialled:
            return await socket.close(1008)
        session.dialled = True
        await socket.accept()
        await session.serve_worker(socket)

    return router


def _describe(error: Exception) -> dict[str, Any]:
    if isinstance(error, HTTPException):
        return {"message": error.detail, "code": CODES[error.status_code]}
    if isinstance(error, Refusal | RequestError):
        return {"message": str(error), "code": getattr(error, "code", "invalid_request")}
    return {"message": "the server cannot reach or write its database or storage", "code": "unavailable"}
