"""The end of a video that is being continued."""

from pathlib import Path
from typing import Any, NamedTuple

from mutoscope.errors import RequestError
from mutoscope.events import Pixels
from mutoscope.media.source import Source, probe
from mutoscope.media.video import Video
from mutoscope.models.extension import last_prompt, resolve_extension
from mutoscope.models.plan import context_frames
from mutoscope.models.spec import ModelSpec
from mutoscope.request import VideoRequest


class Origin(NamedTuple):
    frames: Pixels  # its last ones, [frames, height, width, 3], at any size
    prompt: str | None = None  # of its last clip
    anchor: Any = None  # in a version 1 job, where it is part of the first saved clip's key


class Continuation(NamedTuple):
    """A file that new frames are joined to."""

    source: Source
    added: int  # frames, at the source's rate
    origin: Origin


def follow_video(request: VideoRequest, video: Video) -> tuple[VideoRequest, Origin]:
    """A video in memory is continued at its own size and rate."""
    video = video._as_rendered()  # before any interpolation
    if len(video.frames) == 0:
        raise RequestError("has no frames to carry on from", "video")
    height, width = video.frames.shape[1:3]
    size = f"{width}x{height}"
    if request._size() not in (None, size):
        raise RequestError(f"must be the video's own, {size}; render_to_file can extend at another", "size")
    if request.fps not in (None, video.fps):
        raise RequestError(f"must be the video's own, {video.fps:g}; render_to_file can extend at another", "fps")
    request = request._replace(size=size, fps=video.fps)
    return request, Origin(video.frames, last_prompt(video.report.get("settings")))


def follow_file(spec: ModelSpec, request: VideoRequest, path: Path, output: Path) -> tuple[VideoRequest, Continuation]:
    """The request that the model renders, at its own size and rate, and how its frames join the file's."""
    source = probe(path)
    if output.exists() and output.samefile(path):
        raise RequestError("is the video itself; give another name, so that the original is kept", "output")
    resolved, added = resolve_extension(spec, request, source)
    origin = Origin(source.last_frames(context_frames(spec, resolved), fps=resolved.fps))
    # An unset seed stays so, for an interrupted run to supply.
    return resolved._replace(seed=request.seed), Continuation(source, added, origin)
