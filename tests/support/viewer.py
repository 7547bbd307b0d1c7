"""A stream's client."""

import io
import json

import numpy as np
from PIL import Image
from websockets.sync.client import connect

from tests.support.files import read_video


class Viewer:
    def __init__(self, server, start=None, **options):
        self._server, self.messages, self.chunks, self.count = server, [], [], 0
        address = f"ws{server.url[4:]}/v1/realtime/video"
        options = {"additional_headers": server.headers, "proxy": None, "close_timeout": 0.2} | options
        self.socket = connect(address, **options).__enter__()
        if start is not None:
            self.send("session.start", **start)
            self.id = self.until("video.start")["request_id"]

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def steer(self, event_id, prompt):
        self.send("session.interaction", interaction={"event_id": event_id, "event": {"prompt": prompt}})

    def next(self, timeout=60):
        self.messages.append(message := json.loads(self.socket.recv(timeout)))
        if message["type"] == "video.chunk_metadata":
            self.chunks.append(self.socket.recv(60))
            assert (len(self.chunks[-1]), len(self.chunks) - 1) == (
                message["byte_length"],
                message["transport_chunk_index"],
            )
            message["first_frame"], self.count = self.count, self.count + message["num_frames"]
        return message

    def until(self, kind):
        while (message := self.next())["type"] != kind:
            assert message["type"] not in ("error", "session.done"), message
        return message

    def watch(self, frames):
        while self.count < frames:
            self.until("video.chunk_metadata")

    def frames(self):
        if self.chunks[0].startswith(b"\xff\xd8"):
            return np.stack([Image.open(io.BytesIO(chunk)) for chunk in self.chunks])
        (path := self._server.folder / f"{self.id}.m4s").write_bytes(b"".join(self.chunks))
        return read_video(path)[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
