"""A request's videos, which come as paths, data URLs or bytes, as probed files."""

import hashlib
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mutoscope.errors import RequestError
from mutoscope.media.files import stamp
from mutoscope.media.images import from_data_url, is_still
from mutoscope.media.source import DECODE_SECONDS, Source, probe
from mutoscope.values import File

_REMEMBERED = 16
_probed: dict[Any, Source] = {}  # a probe decodes the whole video, and a render asks several times
_lock = threading.Lock()


@contextmanager
def opened(file: File, field: str, seconds: float = DECODE_SECONDS) -> Iterator[Source]:
    """Its path is a local file for as long as the block lasts. `seconds` limits the decoding."""
    content = _content(file, field)
    if isinstance(content, Path):
        yield _probe(content, (content.absolute(), stamp([content])), field, seconds)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video")
        path.write_bytes(content)
        yield _probe(path, hashlib.sha256(content).digest(), field, seconds)


def is_image(file: File, field: str) -> bool:
    """Tells a mask that is one picture from one that is a video."""
    return is_still(_content(file, field))


def video_bytes(file: File, field: str) -> bytes:
    content = _content(file, field)
    return content.read_bytes() if isinstance(content, Path) else content


def file_digest(file: File, field: str) -> str:
    """Of an image's or a video's content, as settings name it."""
    content = _content(file, field)
    if isinstance(content, bytes):
        return f"sha256:{hashlib.sha256(content).hexdigest()}"
    with content.open("rb") as stream:
        return f"sha256:{hashlib.file_digest(stream, 'sha256').hexdigest()}"


def _content(file: File, field: str) -> Path | bytes:
    """A plain file that can be read, or the bytes themselves."""
    if isinstance(file, bytes):
        return file
    if isinstance(file, str) and file.startswith("data:"):
        return from_data_url(file, field)
    if isinstance(file, str) and file.lower().startswith(("http://", "https://")):
        raise RequestError("URLs are not fetched; download the file first", field)
    try:
        path = Path(file).expanduser()
        if path.exists() and not path.is_file():
            raise ValueError("it is not a plain file")
        path.open("rb").close()
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise RequestError(f"cannot read {str(file)[:200]!r}: {reason}", field) from None
    return path


def _probe(path: Path, key: Any, field: str, seconds: float) -> Source:
    source = _probed.get(key)
    if source is None:
        try:
            source = probe(path, seconds)
        except RequestError as error:
            raise error._renamed("video", field) from None
        with _lock:
            _probed[key] = source
            if len(_probed) > _REMEMBERED:
                del _probed[next(iter(_probed))]
    return replace(source, path=path)
