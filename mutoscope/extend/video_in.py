"""A request's videos and its mask, as windows of float frames on the model's canvas."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mutoscope.events import Pixels
from mutoscope.media.images import read_image
from mutoscope.media.reader import FrameReader, Shares, reading, visible_shares
from mutoscope.models.spec import ModelSpec
from mutoscope.models.video_in import leading, open_videos
from mutoscope.pipeline.canvas import Canvas
from mutoscope.request import ResolvedRequest

_DECODE_SECONDS = 3600.0  # they were held to a limit when the request was resolved


class _Held(NamedTuple):
    """An image, as a video."""

    frame: Pixels

    def window(self, start: int, count: int) -> Pixels:
        return np.broadcast_to(self.frame, (count, *self.frame.shape))


class VideoInputs:
    def __init__(self, readers: dict[str, FrameReader | _Held], canvas: Canvas) -> None:
        self._readers = readers
        self._canvas = canvas

    def window(self, field: str, start: int, count: int) -> Tensor | None:
        """[count, height, width, 3] in 0..1, or None if the request has no such file. A mask has one channel."""
        if field not in self._readers:
            return None
        frames = self._readers[field].window(start, count)
        if field == "mask":
            frames = frames.max(3, keepdims=True)  # ComfyUI's masks are often red, and not white
        return torch.from_numpy(self._canvas.pad(frames)) / 255


@contextmanager
def video_inputs(spec: ModelSpec, request: ResolvedRequest) -> Iterator[VideoInputs]:
    """The first video is cropped to the render's shape. The others are laid over it, whatever their own size."""
    size = (request.width, request.height)
    readers: dict[str, FrameReader | _Held] = {}
    with ExitStack() as stack:
        sources = stack.enter_context(open_videos(request, _DECODE_SECONDS))
        first = leading(sources)
        shares = visible_shares(first, size) if first else (1.0, 1.0)
        for field, source in sources.items():
            readers[field] = stack.enter_context(reading(source, size, request.fps, shares, field))
        if request.mask is not None and "mask" not in sources:
            readers["mask"] = _Held(_middle(read_image(request.mask, "mask"), shares, size))
        yield VideoInputs(readers, Canvas.around(spec, request.height, request.width))


def _middle(image: Image.Image, shares: Shares, size: tuple[int, int]) -> Pixels:
    left = image.width * (1 - shares[0]) / 2
    top = image.height * (1 - shares[1]) / 2
    box = (left, top, image.width - left, image.height - top)
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC, box))
