"""A finished clip as a file, so that a chain can resume.

Format, version 1: a compressed .npz with `version`, `key`, `frames` (uint8, as delivered), `last` (float32, the
whole canvas) and `anchor`. The key is a digest of all that the clip was made from.
"""

import io
import logging
import zipfile
import zlib
from typing import Any, NamedTuple, Protocol

import numpy as np

from mutoscope.events import Pixels

log = logging.getLogger(__name__)
VERSION = 1


class ClipStore(Protocol):
    def load(self, name: str) -> bytes | None: ...

    def save(self, name: str, data: bytes) -> None: ...


class SavedClip(NamedTuple):
    frames: Pixels
    last: Any
    anchor: Any


def pack(clip: SavedClip, key: str) -> bytes:
    np.savez_compressed(buffer := io.BytesIO(), version=VERSION, key=key, **clip._asdict())
    return buffer.getvalue()


def unpack(data: bytes | None, key: str) -> SavedClip | None:
    """None if there is no clip, or it is damaged, or it was made from something else."""
    if data is None:
        return None
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            if file["version"] == VERSION and file["key"] == key:
                return SavedClip(*(file[name] for name in SavedClip._fields))
    except (OSError, ValueError, KeyError, EOFError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error):
        log.warning("A saved clip is damaged, and will be rendered again.")
    return None
