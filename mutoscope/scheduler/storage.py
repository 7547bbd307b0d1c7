"""Where jobs' files live: a folder, or any fsspec URL.

Layout, version 1: `v1/JOB/TOKEN/NAME` for what an attempt wrote, and `v1/JOB/NAME` for what belongs to the job.
"""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from mutoscope.errors import RequestError
from mutoscope.media.files import atomic, make_folder
from mutoscope.scheduler.records import Job

log = logging.getLogger(__name__)
# s3fs tries each call again by itself. With botocore's tries inside each of those, a silent store held one for minutes.
_S3_CLIENT = {"connect_timeout": 5, "read_timeout": 15, "retries": {"total_max_attempts": 1}}


def attempt_key(job: Job, name: str = "") -> str:
    """Under the claim's token, so that a worker that lost its job cannot replace the result."""
    return f"{job.id}/{job.token}/{name}".rstrip("/")


def clips_key(job_id: str) -> str:
    return f"{job_id}/clips"


class Storage:
    def __init__(self, url: str) -> None:
        options: dict[str, Any] = {"use_listings_cache": False}
        if url.startswith("s3"):
            options["config_kwargs"] = _S3_CLIENT
            # Some S3-compatible stores answer a range with the whole object's checksum, which botocore rejects.
            os.environ.setdefault("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_required")
        try:
            self._fs, root = fsspec.url_to_fs(url, **options)
        except (ImportError, ValueError) as error:
            raise RequestError(f"cannot use the storage URL: {error}. S3 needs the `s3` extra") from None
        self._root = f"{root.rstrip('/')}/v1"

    def local_path(self, key: str) -> Path | None:
        return Path(self._path(key)) if isinstance(self._fs, LocalFileSystem) else None

    def put(self, key: str, content: bytes | Path) -> None:
        """Whole, and synced, by the time this returns."""
        path = self.local_path(key)
        with _as_os_errors():
            if path is None:
                return self._write(self._path(key), content)
            make_folder(path.parent)
            with atomic(path) as partial:
                self._write(str(partial), content)

    def _write(self, path: str, content: bytes | Path) -> None:
        if isinstance(content, bytes):
            self._fs.pipe_file(path, content)
        else:
            self._fs.put_file(str(content), path)

    def read(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        with _as_os_errors():
            return self._fs.cat_file(self._path(key), start=start, end=end)

    def find(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self.read(key)
        return None

    def size(self, key: str) -> int:
        with _as_os_errors():
            return self._fs.size(self._path(key))

    @contextmanager
    def as_file(self, key: str) -> Iterator[Path]:
        """Where it lies, or else a copy."""
        path = self.local_path(key)
        if path:
            path.stat()  # raises if it is missing, as a copy would
            yield path
            return
        with tempfile.TemporaryDirectory() as folder:
            with _as_os_errors():
                self._fs.get_file(self._path(key), f"{folder}/file")
            yield Path(folder, "file")

    def remove(self, key: str) -> None:
        with suppress(FileNotFoundError), _as_os_errors():
            self._fs.rm(self._path(key), recursive=True)
            # S3 answers a refused delete with 200, and s3fs does not read on.
            if self.local_path(key) is None and self._fs.find(self._path(key)):
                raise PermissionError(f"the storage did not delete {key}")

    def remove_leftovers(self, job: Job) -> None:
        """Of a job that has ended: what its attempts left, and its clips, unless a storyboard may reuse them."""
        if not job.request.get("shots"):
            self.remove(clips_key(job.id))
        for token in range(1, job.token + 1):
            is_result = token == job.token and job.status == "completed"
            if not is_result:
                self.remove(f"{job.id}/{token}")

    def check(self) -> None:
        """Try each right that a remote store can withhold. Only a place that does not exist is refused."""
        if isinstance(self._fs, LocalFileSystem):
            return
        folder = f"checks/{secrets.token_hex(6)}"
        try:
            self.put(f"{folder}/file", b"check")
        except FileNotFoundError as error:
            raise RequestError(f"cannot use the storage at {self._root}: {error}") from None
        except OSError as error:
            log.error("The storage cannot be written (s3:PutObject): %s", error)
            return
        trials = {
            "read (s3:GetObject)": lambda: self.read(f"{folder}/file"),
            "listed (s3:ListBucket)": lambda: self.find(f"{folder}/missing"),
            "deleted from (s3:DeleteObject)": lambda: self.remove(folder),
        }
        for right, trial in trials.items():
            try:
                trial()
            except OSError as error:
                log.error("The storage cannot be %s: %s", right, error)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Each remote store has errors of its own."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"the storage failed: {error}") from error
