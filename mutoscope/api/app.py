"""The FastAPI application, and the server that runs it."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI

from mutoscope.api.admission import Admission
from mutoscope.api.errors import ErrorBody, handle_errors
from mutoscope.api.guards import BodyLimit
from mutoscope.api.status import status_routes
from mutoscope.api.videos import video_routes
from mutoscope.errors import RequestError
from mutoscope.models.spec import ModelSpec
from mutoscope.request import VideoRequest
from mutoscope.scheduler.backend import Backend


def create_app(backend: Backend, default: ModelSpec) -> FastAPI:
    # No /docs: that page loads its scripts from another host.
    app = FastAPI(
        title="Mutoscope",
        version=version("mutoscope"),
        docs_url=None,
        redoc_url=None,
        responses={"default": {"model": ErrorBody}},
    )
    admission = Admission(backend, default)
    app.include_router(video_routes(backend, admission))
    app.include_router(status_routes(backend, admission))
    app.add_middleware(BodyLimit, limit=backend.settings.max_body_bytes)
    handle_errors(app)
    # The routes read their bodies themselves, so FastAPI does not know this schema.
    schema = VideoRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    app.openapi()["components"]["schemas"] |= {**schema.pop("$defs"), "VideoRequest": schema}
    return app


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise RequestError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    # Connections inherit it. Without it, each answer waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    """Serve on a thread, which leaves signals to the caller."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=3))
    thread = threading.Thread(target=server.run, args=([listener],), name="api", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(10)
