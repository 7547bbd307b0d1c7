"""Watch a stream for six seconds, and change its prompt halfway. Start `mutoscope serve --model demo-causal` first.

[MUTOSCOPE_API_KEY=KEY] python samples/stream_client.py [ws://127.0.0.1:8000]
"""

import json
import os
import sys
from contextlib import ExitStack, suppress

from websockets.exceptions import ConnectionClosedOK, InvalidStatus
from websockets.sync.client import connect

server = sys.argv[1] if len(sys.argv) > 1 else "ws://127.0.0.1:8000"
turn = {"event_id": "turn", "event": {"prompt": "a red ball moving up on a black background"}}
key = os.environ.get("MUTOSCOPE_API_KEY", "").split(",")[0].strip()
headers = {"Authorization": f"Bearer {key}"} if key else {}

with ExitStack() as stack:
    try:
        socket = stack.enter_context(connect(f"{server}/v1/realtime/video", additional_headers=headers, max_size=None))
    except InvalidStatus as error:
        sys.exit(f"{error}. If the server has keys, set MUTOSCOPE_API_KEY to one")
    file = stack.enter_context(open("stream.mp4", "wb"))

    def send(kind: str, **fields: object) -> None:
        with suppress(ConnectionClosedOK):  # the stream may have ended, with chunks still to read
            socket.send(json.dumps({"type": kind, **fields}))

    # With pacing, the server stays one second ahead of what we say that we have played.
    pacing = {"enabled": True, "max_lead_ms": 1000}
    send("session.start", prompt="a red ball moving left on a black background", seconds=6, streaming_pacing=pacing)
    frames = 0
    for data in socket:
        if isinstance(data, bytes):
            file.write(data)  # joined, the chunks are a playable file
            continue
        message = json.loads(data)
        if message["type"] == "error":
            sys.exit(message["message"])
        if message["type"] == "video.chunk_metadata":
            if message["started_event_ids"]:
                print(f"the new prompt starts at frame {frames}")
            before, frames = frames, frames + message["num_frames"]
            if before < 32 <= frames:
                send("session.interaction", interaction=turn)
            send("session.playback", position_seconds=frames / 16)
    print(f"stream.mp4 has {frames} frames")
