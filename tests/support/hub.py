"""A stand-in for the Hugging Face hub, on loopback, which serves folders."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT = "a" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, cache, monkeypatch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache = cache
        self.repositories = {}  # hub id: folder
        self.claimed_sizes = {}  # path: bytes, in listings
        self.downloads = []  # (hub id, path), in order
        self.stalls_on = None  # a path, of which only half is sent
        self.closing = threading.Event()
        url = f"http://127.0.0.1:{self.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        patched = {"ENDPOINT": url, "HF_HUB_CACHE": str(cache), "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in (patched | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {"HF_ENDPOINT": url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": 0, "no_proxy": "*"}.items():
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        super().__exit__(*error)

    def fetched(self):
        return [path for _, path in self.downloads]


def _digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        found = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)/(\w+)/\w+/?(.*)", unquote(urlsplit(self.path).path))
        folder = found and self.server.repositories.get(found[2])
        if not folder:
            return self._send(b"", 404, {"X-Error-Code": "RepoNotFound"})
        _, name, action, path = found.groups()
        if action == "revision":
            return self._send(json.dumps({"id": name, "sha": COMMIT}).encode())
        if action == "tree":
            return self._send(json.dumps([self._listed(folder, f) for f in folder.rglob("*") if f.is_file()]).encode())
        if self.command == "GET":
            self.server.downloads.append((name, path))
        headers = {"X-Repo-Commit": COMMIT, "ETag": _digest(folder / path)}
        return self._send((folder / path).read_bytes(), 200, headers, path == self.server.stalls_on)

    do_HEAD = do_GET

    def _listed(self, folder, file):
        path = file.relative_to(folder).as_posix()
        size = self.server.claimed_sizes.get(path, file.stat().st_size)
        return {"type": "file", "path": path, "size": size, "oid": _digest(file)}

    def _send(self, body, status=200, headers=None, stall=False):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if stall else body)
            if stall:
                self.server.closing.wait(60)

    def log_message(self, *_):
        pass
