"""What a request takes from the videos that it restyles or follows: their rate, length and shape."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from mutoscope.errors import RequestError
from mutoscope.media.footage import is_image, opened
from mutoscope.media.source import DECODE_SECONDS, Source
from mutoscope.models.spec import ModelSpec
from mutoscope.request import VideoRequest
from mutoscope.values import MAX_SIDE

Sources = dict[str, Source]  # by field. The first leads


@contextmanager
def open_videos(request: VideoRequest, seconds: float = DECODE_SECONDS) -> Iterator[Sources]:
    """Without a mask that is an image."""
    sources: Sources = {}
    with ExitStack() as stack:
        for field, file in request._videos().items():
            if field == "mask" and is_image(file, field):
                continue
            source = stack.enter_context(opened(file, field, seconds))
            first = leading(sources) or source
            if source.frames == first.frames:  # tools that make masks and poses seldom keep the rate
                source = replace(source, rate=first.rate, times=first.times, seconds=first.seconds)
            sources[field] = source
        yield sources


def leading(sources: Sources) -> Source | None:
    return next(iter(sources.values()), None)


def with_defaults_from(spec: ModelSpec, request: VideoRequest, source: Source) -> VideoRequest:
    """Every frame of it, at its own rate, unless the request says otherwise."""
    fps = request.fps or max(1.0, float(source.rate))
    changes: dict[str, object] = {"fps": fps}
    if not (request.seconds or request.num_frames or request.shots):
        changes["num_frames"] = _frames(source, fps)
    if not request._size():
        changes["size"] = "{}x{}".format(*render_size(spec, source))
    return request.model_copy(update=changes)


def check_lengths(sources: Sources, frames: int, fps: float) -> None:
    for field, source in sources.items():
        if _frames(source, fps) < frames:
            has = f"{_frames(source, fps)} frames at {fps:.5g} fps ({source.seconds:.4g} s)"
            raise RequestError(f"it has {has}, and {frames} are needed; ask for fewer seconds", field)


def _frames(source: Source, fps: float) -> int:
    return max(1, round(source.seconds * fps))


def render_size(spec: ModelSpec, source: Source) -> tuple[int, int]:
    """The source's own, if the model is at home there; otherwise the model's area in the source's shape."""
    width, height = source.size
    even = width % 2 == 0 and height % 2 == 0
    if source.aspect == 1 and even and 0.4 <= width * height / math.prod(spec.size) <= 1.1:
        return width, height
    return size_for_aspect(spec, source.shape)


def size_for_aspect(spec: ModelSpec, aspect: float) -> tuple[int, int]:
    """On the model's grid, with about the area of its default size."""
    cells = spec.size[0] * spec.size[1] / spec.grid**2
    across = max(1, round(math.sqrt(cells * aspect)))
    down = max(1, round(math.sqrt(cells * (1 / aspect))))
    return min(across * spec.grid, MAX_SIDE), min(down * spec.grid, MAX_SIDE)
