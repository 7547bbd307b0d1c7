"""Keep the account of a render: its events, its times and its report."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, cast

from mutoscope.events import Event, Frames, Pixels, Preview, Progress
from mutoscope.extend.meter import Meter
from mutoscope.extend.origin import Origin
from mutoscope.media.stills import stretch
from mutoscope.models.ignored import ignored_settings, is_guided
from mutoscope.models.plan import ClipPlan
from mutoscope.pipeline.parts import Parts
from mutoscope.pipeline.transformer import TEXT_LENGTH
from mutoscope.report import DriftReport, Report, ShotReport
from mutoscope.request import ResolvedRequest


class Recorder:
    def __init__(self, parts: Parts, request: ResolvedRequest, origin: Origin | None) -> None:
        self.frames = 0
        self._parts = parts
        self._request = request
        self._timings: dict[str, float] = defaultdict(float)
        self._stage = "encoding"
        self._resumed = time.perf_counter()
        self._warnings = ignored_settings(parts.spec, request)
        self._prompts = {request.negative_prompt} if is_guided(request) else set()
        self._shots: list[ShotReport] = []
        self._last_cut = 0
        self._longest_take = 0  # frames without a cut

        # The meter works beside the render, so that a GPU does not wait for it.
        self._meter = Meter(min_frames=parts.spec.frames if parts.spec.causal else 0)
        self._metering = ThreadPoolExecutor(1, "meter")
        self._metered: Future[None] | None = None
        if origin:
            self._meter.follow(stretch(origin.frames[-1], request.width, request.height), origin.prompt)

    def begin(self, clip: ClipPlan) -> None:
        self._clip = clip
        self._prompts.add(clip.prompt)
        self._measure(self._meter.begin, clip.prompt, clip.cut)
        if clip.cut:
            self._last_cut = clip.start
        if not self._shots or self._shots[-1]["shot"] != clip.shot + 1:
            self._shots.append(
                {"shot": clip.shot + 1, "start": clip.start, "frames": 0, "seed": clip.seed, "reused": True}
            )

    def record(self, item: Progress | Preview | Pixels) -> Event:
        """From what a clip gives to an event of the whole video."""
        self._charge()
        if isinstance(item, Preview):
            return item
        if isinstance(item, Progress):
            self._stage = item.stage
            if item.stage == "denoising":
                self._shots[-1]["reused"] = False
            done = self._clip.start + item.fraction * self._clip.frames
            return Progress(item.stage, done / self._request.num_frames)

        self._measure(self._meter.add, item.copy())  # the consumer may draw on its own
        event = Frames(item, self.frames)
        self.frames += len(item)
        self._shots[-1]["frames"] += len(item)
        self._longest_take = max(self._longest_take, self.frames - self._last_cut)
        return event

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The consumer's time is not the render's."""
        self._charge()
        yield
        self._resumed = time.perf_counter()

    def report(self, of_renderer: Report, loras: list[dict[str, Any]]) -> Report:
        report: Report = {
            "settings": self._request._settings(),
            "frames": self.frames,
            **cast(Report, self._parts.report()),
            "timings": {**self._timings, "total": sum(self._timings.values())},
            "lora": loras,
            **of_renderer,
            "drift": self._drift(),
            "warnings": [*self._warnings, *self._cut_prompts(), *of_renderer.get("warnings", [])],
        }
        if self._request.shots:
            report["shots"] = self._shots
        return report

    def _cut_prompts(self) -> list[str]:
        cut = sorted(filter(self._parts.text.is_cut, self._prompts))
        return [
            f"the prompt {text[:40]!r}... is truncated: Wan reads only its first {TEXT_LENGTH} tokens" for text in cut
        ]

    def _drift(self) -> DriftReport | None:
        if self._metered:
            self._metered.result()
        self._metering.shutdown()
        drift = self._meter.report()
        spec = self._parts.spec
        trained = spec.causal and spec.causal.trained_frames
        if drift and trained and self._longest_take > trained:
            advice = "so expect the picture to decay; longlive is made for long video"
            drift["warnings"].append(f"frames past {trained}: {spec.name} was trained on only that many, {advice}")
        return drift

    def _measure(self, method: Callable[..., None], *arguments: Any) -> None:
        """At most one call is outstanding, so that frames cannot pile up."""
        if self._metered:
            self._metered.result()
        self._metered = self._metering.submit(method, *arguments)

    def _charge(self) -> None:
        now = time.perf_counter()
        self._timings[self._stage] += now - self._resumed
        self._resumed = now
