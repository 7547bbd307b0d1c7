"""Keep the account of a render: its events, its times and its report."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from mutoscope.events import Event, Frames, Pixels, Preview, Progress
from mutoscope.extend.meter import Meter
from mutoscope.extend.origin import Origin
from mutoscope.media.stills import stretch
from mutoscope.models.ignored import ignored_settings
from mutoscope.models.plan import ClipPlan
from mutoscope.pipeline.parts import Parts
from mutoscope.report import Report
from mutoscope.request import ResolvedRequest


class Recorder:
    def __init__(self, parts: Parts, request: ResolvedRequest, origin: Origin | None) -> None:
        self.frames = 0
        self._parts = parts
        self._request = request
        self._timings: dict[str, float] = defaultdict(float)
        self._stage = "encoding"
        self._resumed = time.perf_counter()
        self._warnings = ignored_settings(parts.spec, request, vsa=parts.gated)
        self._meter = Meter()
        if origin:
            self._meter.follow(stretch(origin.frames[-1], request.width, request.height))

    def begin(self, clip: ClipPlan) -> None:
        self._clip = clip
        self._meter.begin(clip.prompt)

    def record(self, item: Progress | Preview | Pixels) -> Event:
        """From what a clip gives to an event of the whole video."""
        self._charge()
        if isinstance(item, Preview):
            return item
        if isinstance(item, Progress):
            self._stage = item.stage
            done = self._clip.start + item.fraction * self._clip.frames
            return Progress(item.stage, done / self._request.num_frames)
        if not self._parts.spec.causal:
            self._meter.add(item)
        event = Frames(item, self.frames)
        self.frames += len(item)
        return event

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The consumer's time is not the render's."""
        self._charge()
        yield
        self._resumed = time.perf_counter()

    def report(self, of_renderer: Report, loras: list[dict[str, Any]]) -> Report:
        return {
            "settings": self._request._settings(),
            "frames": self.frames,
            **cast(Report, self._parts.report()),
            "timings": {**self._timings, "total": sum(self._timings.values())},
            "lora": loras,
            **of_renderer,
            "drift": cast(Any, self._meter.report()),
            "warnings": self._warnings + of_renderer.get("warnings", []),
        }

    def _charge(self) -> None:
        now = time.perf_counter()
        self._timings[self._stage] += now - self._resumed
        self._resumed = now
