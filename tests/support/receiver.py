"""A webhook receiver on loopback. A URL's path says how it answers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.server import eventually


class Call(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def event(self):
        return json.loads(self.body)


class Receiver(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.calls = []
        self.mended = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def about(self, job):
        return [call for call in self.calls if call.event["data"]["id"] == job]

    def awaited(self, job, count=1):
        return eventually(lambda: self.about(job)[count - 1 :], 30)[0]

    def handle_error(self, *_):
        """The sender hangs up on a call that takes too long."""

    def __exit__(self, *_):
        self.mended.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.calls.append(Call(self.path, dict(self.headers), body))
        route, _, query = self.path.partition("?")
        if route == "/drip":  # never silent for long, and never done
            self.wfile.write(b"HTTP/1.1 200 OK\r\nx: ")
            while not self.server.mended.wait(0.2):
                self.wfile.write(b"a")
            self.wfile.write(b"\r\n\r\n")
            return
        status = 204
        if not self.server.mended.is_set():
            status = {"/broken": 500, "/moved": 307}.get(route, 204)
        self.send_response(status)
        self.send_header("location", query)
        self.send_header("set-cookie", "session=private")
        self.end_headers()

    def log_message(self, *_):
        pass
