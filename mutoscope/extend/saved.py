"""A finished clip as a file, so that a chain can resume and a storyboard can be edited.

Format, version 2: a compressed .npz with `version`, `key`, `frames` (uint8, as delivered), `last` (float32, the
frames that are carried on, each the whole canvas) and the drift corrector's arrays.
The key is a digest of all that the clip was made from.

Version 1 has one frame as `last`, and no such arrays. Its `anchor` is part of the next clip's key.
"""

import io
import logging
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from mutoscope.events import Pixels

log = logging.getLogger(__name__)
VERSION = 2
_DRIFT = ("history", "key_frame", "backdrop")


class ClipStore(Protocol):
    def load(self, name: str) -> bytes | None: ...

    def save(self, name: str, data: bytes) -> None: ...


class SavedClip(NamedTuple):
    frames: Pixels
    last: Any
    drift: Mapping[str, Any]
    anchor: Any = None


def pack(clip: SavedClip, key: str) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, version=VERSION, key=key, frames=clip.frames, last=clip.last, **clip.drift)
    return buffer.getvalue()


def unpack(data: bytes | None, key: str) -> SavedClip | None:
    """None if there is no clip, or it is damaged, or it was made from something else."""
    if data is None:
        return None
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            if file["key"] != key:
                return None
            if file["version"] == 1:
                return SavedClip(file["frames"], file["last"][None], {}, file["anchor"])
            if file["version"] == VERSION:
                return SavedClip(file["frames"], file["last"], {name: file[name] for name in _DRIFT if name in file})
    except (OSError, ValueError, KeyError, EOFError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error):
        log.warning("A saved clip is damaged, and will be rendered again.")
    return None
