"""Files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mutoscope.errors import RequestError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`, synced and renamed onto it if the block succeeds."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def prepare_output(path: Path) -> None:
    """Make the folder and try a write, so that a bad path is found before the render and not after."""
    try:
        if path.exists() and not path.is_file():
            raise RequestError(f"{path} is not a plain file; give a file name such as video.mp4", "output")
        path.parent.mkdir(parents=True, exist_ok=True)
        probe = path.with_name(f".{secrets.token_hex(8)}.partial")
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}", "output") from None
