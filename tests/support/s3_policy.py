"""S3's answers to a client that may neither list nor delete, in front of a server that has no policies."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class ReadAndWriteOnly(ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = port
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _relay(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        is_on_the_bucket = "/" not in self.path.partition("?")[0].strip("/")
        if is_on_the_bucket or self.command == "DELETE":
            return self._deny()
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        response = upstream.getresponse()
        body = response.read()
        upstream.close()
        if response.status == 404:  # which only one who may list is told
            return self._deny()
        self._answer(response.status, response.getheaders(), body)

    def _deny(self):
        self._answer(403, [("content-length", str(len(DENIED)))], DENIED)

    def _answer(self, status, headers, body):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay
