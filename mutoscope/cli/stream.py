import logging
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from mutoscope.cli.flags import REQUEST, Output, Prompt, with_flags
from mutoscope.errors import RequestError

if TYPE_CHECKING:
    from mutoscope.stream_client import Stream

log = logging.getLogger(__name__)


@with_flags(fields=REQUEST)
def stream(
    *,
    prompt: Prompt = None,
    fields: dict[str, Any],
    server: Annotated[str, typer.Option(help="A running server.")] = "http://127.0.0.1:8000",
    output: Output = Path("stream.mp4"),
) -> None:
    """Save a video as a server makes it (experimental). Type a line to change the prompt; Ctrl-C stops.

    With `-o -`, the fragments go to standard output, for a player.
    """
    from mutoscope.client import authorisation, server_root, wire_fields
    from mutoscope.media.files import prepare_output
    from mutoscope.stream_client import open_stream

    start = wire_fields(prompt, fields)
    piped = str(output) == "-"
    if not piped:
        prepare_output(output)
    with open_stream(server_root(server), authorisation(None), start) as live:
        log.info("%s, seed %d", live.id, live.settings["seed"])
        threading.Thread(target=_read_prompts, args=(live,), daemon=True).start()
        if piped:
            _receive(live, sys.stdout.buffer)
        else:
            _save(live, output)


def _save(live: "Stream", output: Path) -> None:
    """What has arrived is kept, however the stream ends."""
    import tempfile

    from mutoscope.media.files import atomic
    from mutoscope.media.fragments import defragment

    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".") as folder:
        fragments = Path(folder, "stream.m4s")
        try:
            with fragments.open("wb") as file:
                _receive(live, file)
        finally:
            if fragments.stat().st_size:
                with atomic(output) as partial:
                    defragment(fragments, partial)
                print(output)


def _receive(live: "Stream", file: IO[bytes]) -> None:
    from mutoscope.cli.local import progress_bars

    def stop(*_: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=live.stop, daemon=True).start()

    signal.signal(signal.SIGINT, stop)
    frames = 0
    with progress_bars() as bars:
        task = bars.add_task("starting", total=None)
        for message in live.messages():
            match message:
                case bytes():
                    file.write(message)
                    file.flush()
                case {"type": "session.queued", "queue_position": position}:
                    bars.update(task, description=f"number {position} in the queue")
                case {"type": "video.chunk_metadata", "num_frames": count}:
                    frames += count
                    bars.update(task, description=f"{frames} frames")
                case {"type": "error", "message": text}:
                    log.warning("%s", text)


def _read_prompts(live: "Stream") -> None:
    # Not sys.stdin: a thread that waits on that would hold its lock as Python exits.
    with suppress(OSError), open(0, "rb", buffering=0, closefd=False) as lines:
        for line in lines:
            with suppress(RequestError):  # such as an empty line
                live.set_prompt(line.decode(errors="replace").strip())
