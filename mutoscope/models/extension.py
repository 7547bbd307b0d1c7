"""Resolve a request that continues a video."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from mutoscope.errors import RequestError
from mutoscope.media.joining import frames_needed
from mutoscope.media.source import Source
from mutoscope.models.resolve import resolve
from mutoscope.models.spec import ModelSpec
from mutoscope.models.video_in import render_size
from mutoscope.request import ResolvedRequest, VideoRequest


class Extension(NamedTuple):
    request: ResolvedRequest  # what the model renders, at its own size and rate
    added: int  # frames, at the source's rate


def resolve_extension(spec: ModelSpec, request: VideoRequest, source: Source) -> Extension:
    """`seconds` and `num_frames` are what is added to the video. `size` and `fps` are the model's."""
    fps = request.fps or spec.fps
    added = request.num_frames
    if request.seconds is not None:
        added = max(1, round(request.seconds * source.rate))
        if request.num_frames not in (None, added):
            raise RequestError(f"{request.seconds:g} s is {added} frames; give seconds or num_frames", "num_frames")
    changes: dict[str, Any] = {"fps": fps, "seconds": None}
    if added:
        changes["num_frames"] = frames_needed(added, source.rate, fps)
    if not request._size():
        changes["size"] = "{}x{}".format(*render_size(spec, source))
    resolved = resolve(spec, request.model_copy(update=changes), continuing=True)
    if not added:
        added = max(1, math.floor(round(resolved.seconds * source.rate, 4)))
    return Extension(resolved, added)


def last_prompt(settings: Mapping[str, Any] | None) -> str | None:
    """Of a video that was rendered with these."""
    if not settings:
        return None
    if settings.get("shots"):
        return settings["shots"][-1]["prompt"]
    return [settings["prompt"], *settings["prompts"]][-1]
