"""Mutoscope: video diffusion inference for Wan.

The names in `__all__` here and in `mutoscope.attention` are the public Python interface. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mutoscope.engine import Engine
    from mutoscope.errors import ModelError, RenderError, RequestError
    from mutoscope.events import Done, Frames, Progress
    from mutoscope.media.video import Video
    from mutoscope.pipeline.stock import use_sparse_attention
    from mutoscope.request import VideoRequest

__all__ = [
    "Done",
    "Engine",
    "Frames",
    "ModelError",
    "Progress",
    "RenderError",
    "RequestError",
    "Video",
    "VideoRequest",
    "use_sparse_attention",
]

_HOMES = {
    "engine": ("Engine",),
    "errors": ("ModelError", "RenderError", "RequestError"),
    "events": ("Done", "Frames", "Progress"),
    "media.video": ("Video",),
    "pipeline.stock": ("use_sparse_attention",),
    "request": ("VideoRequest",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"mutoscope.{module}"), name)
    raise AttributeError(f"module 'mutoscope' has no attribute {name!r}")
