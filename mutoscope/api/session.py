"""One viewer's stream: its messages in, the worker's chunks out, and the credit that keeps the two in step."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect
from fastapi.concurrency import run_in_threadpool

from mutoscope.api.messages import MAX_OTHER_BYTES, Interaction, Pacing, Playback, Refusal, parse, read
from mutoscope.errors import RequestError
from mutoscope.scheduler import link
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.jobs import Job

_MAX_WAITING = 64  # interactions that the worker has not been sent


class Viewer:
    def __init__(self, socket: WebSocket) -> None:
        self._socket, self._sending = socket, asyncio.Lock()

    async def receive(self, limit: int) -> tuple[str, dict[str, Any]]:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        return parse(message.get("text"), limit)

    async def send(self, kind: str, data: bytes | None = None, /, **fields: Any) -> None:
        async with self._sending:  # nothing may come between a chunk's metadata and its bytes
            try:
                await self._socket.send_text(json.dumps({"type": kind, **fields}))
                if data is not None:
                    await self._socket.send_bytes(data)
            except RuntimeError:  # it has closed
                raise WebSocketDisconnect from None


class Session:
    def __init__(self, backend: Backend, viewer: Viewer, job: Job, pacing: Pacing | None, steerable: bool) -> None:
        self.job, self.dialled = job, False
        self._backend, self._viewer, self._steerable = backend, viewer, steerable
        self._lead = pacing.max_lead_ms / 1000 if pacing and pacing.enabled else None
        self._chunks: asyncio.Queue[bytes | None] = asyncio.Queue()  # bounded by the credit that the worker has
        self._orders: list[dict[str, Any]] = []
        self._changed = asyncio.Event()
        self._count, self._sent, self._playhead = 0, 0, 0.0
        self._moved, self._blocked = time.monotonic(), False
        self._stopped = self._ended = self._over = False

    async def run(self) -> dict[str, Any]:
        """The fields of `session.done`. Raises Refusal or WebSocketDisconnect for any other end."""
        tasks = [asyncio.create_task(work) for work in (self._listen(), self._watch(), self._forward())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for error in [task.exception() for task in tasks if task in done]:
                if error:
                    raise error
            return {"chunks": self._count, "stopped": self._stopped}
        finally:
            for task in tasks:
                task.cancel()
            self._over = True
            self._order(stop=True)
            if not self.dialled:
                await run_in_threadpool(self._backend.jobs.cancel, self.job.id)

    async def serve_worker(self, worker: WebSocket) -> None:
        self._moved = time.monotonic()
        commands = asyncio.create_task(self._command(worker))
        try:
            while (message := await worker.receive())["type"] == "websocket.receive":
                if message.get("text") == link.END:
                    self._ended = True
                elif not self._over:
                    self._chunks.put_nowait(message["bytes"])
        finally:
            commands.cancel()
            self._chunks.put_nowait(None)

    @property
    def _allowed(self) -> float:
        """The worker goes on while it has made fewer frames than this."""
        if self._lead is None:
            return self._sent + link.WINDOW
        # A player cannot reach the very last frames that were made, so a few are always allowed.
        fps = self.job.request["fps"]
        return min(self._sent + link.WINDOW, self._playhead * fps + max(4, self._lead * fps))

    def _order(self, **order: Any) -> None:
        self._orders.append(order)
        self._changed.set()

    async def _command(self, worker: WebSocket) -> None:
        told = 0.0
        with suppress(WebSocketDisconnect, RuntimeError):
            while True:
                self._changed.clear()
                while self._orders:
                    await worker.send_json(self._orders.pop(0))
                # Credit goes in lumps, unless it is the playhead that holds the worker back.
                if self._allowed >= told + link.WINDOW / 3 or told < self._allowed < self._sent + link.WINDOW:
                    await worker.send_json({"allow": (told := self._allowed)})
                await self._changed.wait()

    async def _listen(self) -> None:
        while True:
            try:
                await self._handle(*await self._viewer.receive(MAX_OTHER_BYTES))
            except (Refusal, RequestError) as error:
                await self._viewer.send(
                    "error", message=str(error), code=getattr(error, "code", "invalid_request"), fatal=False
                )

    async def _handle(self, kind: str, fields: dict[str, Any]) -> None:
        if kind == "session.ping":
            await self._viewer.send("session.pong")
        elif kind == "session.playback":
            self._playhead = max(self._playhead, read(Playback, fields).position_seconds)
            self._changed.set()
        elif kind == "session.stop":
            if not self._stopped:
                self._stopped = True
                self._order(stop=True)
            if not self.dialled:
                await run_in_threadpool(self._backend.jobs.cancel, self.job.id)
        elif kind == "session.start" or self._stopped:
            raise Refusal(
                "out_of_order", f"{kind} cannot follow {'session.stop' if self._stopped else 'session.start'}"
            )
        else:
            interaction = read(Interaction, fields).interaction
            if len(interaction.event.prompt) > (limit := self._backend.settings.max_prompt_chars):
                raise RequestError(f"this server takes at most {limit} characters", "prompt")
            if not self._steerable:
                raise RequestError(f"{self.job.model} renders this video in one piece, so its prompt cannot change")
            if len(self._orders) >= _MAX_WAITING:
                raise Refusal("too_many_interactions", f"{_MAX_WAITING} prompts are waiting already")
            await self._viewer.send("session.interaction.queued", request_id=self.job.id, event_id=interaction.event_id)
            self._order(prompt=interaction.event.prompt, event_id=interaction.event_id)

    async def _forward(self) -> None:
        while (message := await self._chunks.get()) is not None:
            facts, data = link.unpack_chunk(message)
            more = {
                "request_id": self.job.id,
                "kind": "media",
                "byte_length": len(data),
                "transport_chunk_index": self._count,
            }
            self._moved, self._blocked = time.monotonic(), True
            await self._viewer.send("video.chunk_metadata", data, **more, **facts)
            self._blocked = False
            self._count, self._sent = self._count + 1, self._sent + facts["num_frames"]
            self._changed.set()
        if not self._ended:
            raise Refusal("worker_lost", "the stream's worker died or was stopped")
        # `session.done` means that the recording can be downloaded.
        while (job := await self._row()) and not job.completed_at:
            await asyncio.sleep(0.02)
        self._conclude(job)

    async def _watch(self) -> None:
        position, idle = None, self._backend.settings.stream_idle_seconds
        while True:
            await asyncio.sleep(0.25)
            job = await self._row()
            # Once the worker has said its last, what it sent still goes out first.
            if not self._ended and (job is None or job.completed_at):
                return self._conclude(job)
            if job and job.status == "queued":
                if position != (position := await run_in_threadpool(self._backend.jobs.position, job)):
                    await self._viewer.send("session.queued", request_id=job.id, queue_position=position)
            elif not (self._blocked or self._sent + 2 >= self._allowed):
                self._moved = time.monotonic()  # it is the worker's turn
            elif time.monotonic() - self._moved > idle:
                what = "read nothing" if self._blocked else "played nothing (session.playback)"
                raise Refusal("idle_timeout", f"the viewer has {what} for {idle:g} s")

    async def _row(self) -> Job | None:
        return await run_in_threadpool(self._backend.jobs.get, self.job.id)

    def _conclude(self, job: Job | None) -> None:
        if job and job.error:
            raise Refusal(job.error["code"], job.error["message"])
        if not (self._stopped or (job and job.status == "completed")):
            raise Refusal("cancelled", "the stream was cancelled")
