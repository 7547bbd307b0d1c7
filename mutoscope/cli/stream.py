import json
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Any

import typer

from mutoscope.cli.flags import REQUEST, Output, with_flags
from mutoscope.errors import RenderError, RequestError, ServerError

log = logging.getLogger(__name__)


@with_flags(fields=REQUEST)
def stream(
    prompt: str,
    fields: dict[str, Any],
    server: Annotated[str, typer.Option(help="A running server.")] = "http://127.0.0.1:8000",
    output: Output = Path("stream.mp4"),
) -> None:
    """Save a video as a server makes it (experimental). Type a line to change the prompt; Ctrl-C stops.

    With `-o -`, the fragments go to standard output, for a player.
    """
    from mutoscope.client import wire_fields
    from mutoscope.media.files import prepare_output

    start, piped = wire_fields(prompt, fields), str(output) == "-"
    if not piped:
        prepare_output(output)
    with _connect(server) as socket:
        socket.send(json.dumps({"type": "session.start", **start}))
        threading.Thread(target=_read_prompts, args=(socket,), daemon=True).start()
        if piped:
            _receive(socket, sys.stdout.buffer)
        else:
            _save(socket, output)


@contextmanager
def _connect(server: str) -> Iterator[Any]:
    from websockets.exceptions import InvalidStatus, WebSocketException
    from websockets.sync.client import connect

    from mutoscope.client import authorisation, server_root

    address = f"ws{server_root(server)[4:]}/v1/realtime/video"
    with ExitStack() as stack:
        try:
            socket = stack.enter_context(connect(address, additional_headers=authorisation(None), max_size=None))
        except InvalidStatus as error:
            advice = ". Set MUTOSCOPE_API_KEY" * (error.response.status_code == 401)
            raise ServerError(f"{server} refused the stream with HTTP {error.response.status_code}{advice}") from None
        except (OSError, WebSocketException) as error:
            raise ServerError(f"cannot reach {server}: {error}") from None
        yield socket


def _save(socket: Any, output: Path) -> None:
    """What has arrived is kept, however the stream ends."""
    import tempfile

    from mutoscope.media.files import atomic
    from mutoscope.media.fragments import defragment

    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".") as folder:
        fragments = Path(folder, "stream.m4s")
        try:
            with fragments.open("wb") as file:
                _receive(socket, file)
        finally:
            if fragments.stat().st_size:
                with atomic(output) as partial:
                    defragment(fragments, partial)
                print(output)


def _receive(socket: Any, file: IO[bytes]) -> None:
    from websockets.exceptions import ConnectionClosed

    from mutoscope.cli.local import progress_bars

    def stop(*_: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=_send, args=(socket, {"type": "session.stop"}), daemon=True).start()

    signal.signal(signal.SIGINT, stop)
    with progress_bars() as bars, suppress(ConnectionClosed):
        task, frames = bars.add_task("starting", total=None), 0
        for message in socket:
            if isinstance(message, bytes):
                file.write(message)
                file.flush()
                continue
            match json.loads(message):
                case {"type": "video.start", "request_id": name, "config": config}:
                    log.info("%s, seed %d", name, config["seed"])
                case {"type": "session.queued", "queue_position": position}:
                    bars.update(task, description=f"number {position} in the queue")
                case {"type": "video.chunk_metadata", "num_frames": count}:
                    bars.update(task, description=f"{(frames := frames + count)} frames")
                case {"type": "error", "fatal": False, "message": text}:
                    log.warning("%s", text)
                case {"type": "error", "message": text, "code": code}:
                    raise RequestError(text) if code == "invalid_request" else RenderError(text, code)
                case {"type": "session.done"}:
                    return
    raise ServerError("the connection to the server was lost")


def _read_prompts(socket: Any) -> None:
    # Not sys.stdin: a thread that waits on that would hold its lock as Python exits.
    with suppress(OSError), open(0, "rb", buffering=0, closefd=False) as lines:
        for line in lines:
            if prompt := line.decode(errors="replace").strip():
                _send(socket, {"type": "session.interaction", "interaction": {"event": {"prompt": prompt}}})


def _send(socket: Any, message: dict[str, Any]) -> None:
    from websockets.exceptions import ConnectionClosed

    with suppress(ConnectionClosed):
        socket.send(json.dumps(message))
