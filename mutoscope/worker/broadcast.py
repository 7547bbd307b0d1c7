"""The worker's end of a stream."""

import itertools
import json
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from mutoscope.errors import RenderError
from mutoscope.events import Pixels
from mutoscope.media.fragments import defragment, fragment_writer
from mutoscope.media.mp4 import Write
from mutoscope.media.stills import encode
from mutoscope.scheduler import link
from mutoscope.scheduler.jobs import Job


class _Mark(NamedTuple):
    """Of a frame: its block or clip, and the viewer's events."""

    block: int
    started: tuple[str, ...]
    active: tuple[str, ...]


class Broadcast:
    def __init__(self, connection: ClientConnection, jpeg: bool, tick: Callable[[], None]) -> None:
        """`tick` is called while the viewer is waited for."""
        self.stopped = False
        self._connection, self._jpeg, self._tick = connection, jpeg, tick
        self._made, self._allowed = 0, link.WINDOW
        self._waiting: deque[tuple[str, str]] = deque(maxlen=256)  # event ids and prompts
        self._prompt: str | None = None
        self._mark = _Mark(-1, (), ())
        self._marks: deque[_Mark] = deque()  # of the frames that are inside the encoder
        self._announced = -1

    def steer(self) -> str | None:
        self.listen()
        started = tuple(event_id for event_id, _ in self._waiting)
        self._prompt = self._waiting[-1][1] if started else self._prompt
        self._waiting.clear()
        self._mark = _Mark(self._mark.block + 1, started, started[-1:] or self._mark.active)
        return self._prompt

    def listen(self, seconds: float = 0) -> None:
        """Take in what the API has sent, waiting so long for the first of it."""
        try:
            while True:
                order, seconds = json.loads(self._connection.recv(seconds)), 0
                self._allowed = max(self._allowed, order.get("allow", 0))
                self.stopped |= "stop" in order
                if "prompt" in order:
                    self._waiting.append((order["event_id"], order["prompt"]))
        except TimeoutError:
            pass
        except WebSocketException:
            self.stopped = True

    @contextmanager
    def writer(self, path: Path, size: tuple[int, int], fps: float) -> Iterator[Write]:
        """Sends the frames, and records them at `path`. A write returns when the viewer has room for more."""
        with fragment_writer(live := path.with_suffix(".m4s"), size, fps, self._fragments) as encode_frames:

            def write(frames: Pixels) -> None:
                self._marks.extend([self._mark] * len(frames))
                encode_frames(frames)
                for frame in frames if self._jpeg else ():
                    self._send(self._mark, 1, encode(frame, "JPEG", quality=90))
                self._made += len(frames)
                while self._made >= self._allowed and not self.stopped:
                    self.listen(0.25)
                    self._tick()

            yield write
        if self._made:
            defragment(live, path)

    def _fragments(self, fragments: list[bytes]) -> None:
        marked = [(self._marks.popleft(), fragment) for fragment in fragments]
        for mark, group in itertools.groupby([] if self._jpeg else marked, lambda pair: pair[0]):
            parts = [fragment for _, fragment in group]
            self._send(mark, len(parts), b"".join(parts))

    def _send(self, mark: _Mark, frames: int, data: bytes) -> None:
        started, self._announced = mark.started if mark.block > self._announced else (), mark.block
        facts: dict[str, Any] = {"num_frames": frames, "generation_chunk_index": mark.block}
        # A prompt takes effect at once, so its event completes as it starts.
        facts |= {"started_event_ids": started, "active_event_ids": mark.active, "completed_event_ids": started}
        with suppress(WebSocketException, OSError):  # `listen` notices
            self._connection.send(link.pack_chunk(facts, data))


@contextmanager
def dial_back(job: Job, tick: Callable[[], None]) -> Iterator[Broadcast]:
    headers = {link.SECRET_HEADER: job.stream["secret"], link.TOKEN_HEADER: str(job.token)}
    address = f"{job.stream['url']}{link.PATH}/{job.id}"
    with ExitStack() as stack:
        try:
            options: dict[str, Any] = {"proxy": None, "compression": None, "close_timeout": 2}
            connection = stack.enter_context(connect(address, additional_headers=headers, **options))
        except (WebSocketException, OSError, ValueError) as error:
            advice = "If the viewer is still there, set MUTOSCOPE_ADVERTISE_URL on the API"
            raise RenderError(
                f"the worker cannot reach the stream's viewer ({error}). {advice}", "viewer_lost"
            ) from None
        try:
            yield Broadcast(connection, job.stream["format"] == "jpeg", tick)
        finally:
            with suppress(WebSocketException, OSError):
                connection.send(link.END)
