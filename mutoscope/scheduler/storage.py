"""Where jobs' files live: a folder, or any fsspec URL.

Layout, version 1: `v1/JOB/TOKEN/NAME` for what an attempt wrote, and `v1/JOB/NAME` for what belongs to the job.
"""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from mutoscope.errors import RequestError
from mutoscope.media.files import atomic


def attempt_key(job: Any, name: str = "") -> str:
    """Under the claim's token, so that a worker that lost its job cannot replace the result."""
    return f"{job.id}/{job.token}/{name}".rstrip("/")


class Storage:
    def __init__(self, url: str) -> None:
        try:
            self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise RequestError(f"cannot use the storage URL: {error}. S3 needs the `s3` extra") from None
        self._root = f"{root.rstrip('/')}/v1"

    def local_path(self, key: str) -> Path | None:
        return Path(self._path(key)) if isinstance(self._fs, LocalFileSystem) else None

    def put(self, key: str, content: IO[bytes]) -> None:
        """Whole, and synced, by the time this returns."""
        path = self.local_path(key)
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(path) as partial, partial.open("wb") as file:
                shutil.copyfileobj(content, file)
        else:
            self._fs.pipe_file(self._path(key), content.read())

    def open(self, key: str) -> IO[bytes]:
        return self._fs.open(self._path(key), "rb")

    def read(self, key: str) -> bytes:
        with self.open(key) as file:
            return file.read()

    def remove(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm(self._path(key), recursive=True)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"
