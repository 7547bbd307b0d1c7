"""What one heavy request does to the API: the slowest /healthz meanwhile, and the memory that it adds."""

import base64
import io
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
from PIL import Image

from benchmarks.deployment import deployed

MB = 10**6


def png_of_64_megapixels(mode: str) -> bytes:
    buffer = io.BytesIO()
    Image.new(mode, (8000, 8000)).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def requests() -> Iterator[tuple[str, str, bytes | dict[str, Any]]]:
    """A name, a route under /v1/videos, and a JSON body or a form's files."""
    yield "a 250 MB prompt", "", b'{"prompt": "' + b"a" * 250 * MB + b'"}'
    yield "30 MB of [],", "", b'{"prompt": [' + b"[]," * 10 * MB + b"[]]}"
    yield "4 MB of [],", "", b'{"prompt": [' + b"[]," * (4 * MB // 3) + b"[]]}"
    for mode in ("RGB", "RGBA"):
        yield f"a 64-megapixel {mode} PNG", "", {"input_reference": png_of_64_megapixels(mode)}
    yield "a 250 MB upload", "/extensions", {"video": bytes(250 * MB)}
    url = b"data:video/mp4;base64," + base64.b64encode(bytes(187 * MB))
    yield "a 250 MB data URL", "/extensions", b'{"prompt": "a", "video": "' + url + b'"}'


def send(url: str, body: bytes | dict[str, Any]) -> int:
    with httpx.Client(timeout=300, trust_env=False, headers={"idempotency-key": "a"}) as client:
        if isinstance(body, dict):
            return client.post(url, data={"prompt": "a"}, files=body).status_code
        with tempfile.TemporaryDirectory() as folder:  # from a file, or this process's own copying would be timed
            Path(folder, "body").write_bytes(body)
            with Path(folder, "body").open("rb") as file:
                return client.post(url, content=file).status_code


def peak_bytes(pid: int) -> int:
    """On Linux."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def main() -> None:
    for name, route, body in requests():
        with deployed("api", "--model", "demo") as server, ThreadPoolExecutor(1) as pool:
            idle = peak_bytes(server.pid)
            slowest = 0.0
            status = pool.submit(send, f"{server.url}/v1/videos{route}", body)
            while not status.done():
                slowest = max(slowest, server.http.get("/healthz").elapsed.total_seconds())
                time.sleep(0.01)
            peak = peak_bytes(server.pid)
        print(f"{name}: {status.result()}; /healthz took at most {slowest:.2f} s; {(peak - idle) / MB:.0f} MB more")


if __name__ == "__main__":
    main()
