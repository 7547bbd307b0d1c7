"""Load a checkpoint once, then turn requests into events."""

import os
import time
from collections import defaultdict
from collections.abc import Generator
from typing import Self

import torch

from mutoscope.events import Done, Event, Frames, Progress
from mutoscope.media.video import Video, collect
from mutoscope.models.lookup import default_model, find_model
from mutoscope.models.resolve import resolve
from mutoscope.pipeline.attending import Attending
from mutoscope.pipeline.clip import render_clip
from mutoscope.pipeline.loading import Parts, load_parts, pick_device, pick_dtype
from mutoscope.request import ResolvedRequest, VideoRequest


class Engine:
    """Renders one request at a time. Make one with `Engine.load`."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
    ) -> Self:
        """`model` is an alias, a hub id or a folder. The defaults are a GPU in bf16, or else the CPU in fp32."""
        target = pick_device(device)
        spec = find_model(default_model(target.type == "cuda") if model is None else os.fspath(model))
        return cls(load_parts(spec, target, pick_dtype(dtype, target)))

    @property
    def model(self) -> str:
        return self._parts.spec.name

    def generate(self, request: VideoRequest) -> Generator[Event, None, None]:
        """Progress and Frames as they come, then Done. Closing the generator cancels the render."""
        return self._events(resolve(self._parts.spec, request))

    def render(self, request: VideoRequest) -> Video:
        """The whole video, in memory."""
        resolved = resolve(self._parts.spec, request)
        return collect(self._events(resolved), resolved)

    @torch.no_grad()
    def _events(self, request: ResolvedRequest) -> Generator[Event, None, None]:
        parts = self._parts
        attending = Attending(parts, request)
        timings: dict[str, float] = defaultdict(float)
        stage, count, resumed = "encoding", 0, time.perf_counter()
        for item in render_clip(parts, request, attending.for_clip()):
            if isinstance(item, Progress):
                event: Event = item
            else:
                event = Frames((item * 255).round().to(torch.uint8).contiguous().cpu().numpy(), count)
                count += len(item)
            timings[stage] += time.perf_counter() - resumed  # the consumer's time is not ours
            stage = item.stage if isinstance(item, Progress) else stage
            yield event
            resumed = time.perf_counter()
        machine = {"device": str(parts.device), "dtype": str(parts.dtype).removeprefix("torch.")}
        timings["total"] = sum(timings.values())
        yield Done({"settings": request._settings(), **machine, "timings": dict(timings), **attending.report()})
