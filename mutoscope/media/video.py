"""A finished video in memory."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mutoscope.errors import RequestError
from mutoscope.events import Done, Event, Frames, Pixels, Progress
from mutoscope.media.delivery import as_rate, check_rate, interpolated, known_cuts, retimed_count, sound_field
from mutoscope.media.footage import opened
from mutoscope.media.notes import notes_of
from mutoscope.media.retiming import Retimer
from mutoscope.media.source import Source
from mutoscope.media.writers import open_writer, prepare_video, written_path
from mutoscope.report import Report
from mutoscope.request import VideoRequest
from mutoscope.values import File

log = logging.getLogger(__name__)


class _Rendered(NamedTuple):
    """A video as the model made it."""

    frames: Pixels
    fps: float
    cuts: frozenset[int] = frozenset()
    sound: File | None = None  # the video that it restyles


@dataclass(frozen=True, eq=False)
class Video:
    frames: Pixels = field(repr=False)  # [frames, height, width, 3]
    fps: float
    report: Report
    _rendered: _Rendered | None = field(default=None, init=False, repr=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """In the format that the extension names. Gives the file, or the folder of PNG frames."""
        path = Path(path)
        format = prepare_video(path, self.report.get("settings", {}).get("output_format"))
        rate = as_rate(self.fps)
        check_rate(format, rate)
        size = (self.frames.shape[2], self.frames.shape[1])
        notes = notes_of(self.report)
        with ExitStack() as stack:
            sound = self._sound(stack)
            if sound and sound.sound and not format.has_sound:
                log.warning("The sound is left out: %s cannot hold any.", format.name)
            write = stack.enter_context(
                open_writer(path, format, size, rate, (lambda: notes) if notes else None, sound)
            )
            write(self.frames)
        return written_path(path, format)

    def _sound(self, stack: ExitStack) -> Source | None:
        if self._rendered is None or self._rendered.sound is None:
            return None
        try:
            return stack.enter_context(opened(self._rendered.sound, "input_video"))
        except RequestError as error:
            log.warning("The video is saved without sound: %s.", error)
            return None

    def _as_rendered(self) -> "Video":
        """Before interpolation."""
        if self._rendered is None:
            return self
        return Video(self._rendered.frames, self._rendered.fps, self.report)


def collect(
    events: Iterable[Event],
    on_progress: Callable[[Progress], None] | None = None,
    *,
    after: Video | None = None,
    request: VideoRequest | None = None,
) -> Video:
    """The result begins with `after`. It keeps the sound of a video that `request` restyles."""
    chunks: deque[Pixels] = deque()
    for event in events:
        if isinstance(event, Frames):
            chunks.append(event.frames)
        elif isinstance(event, Done):
            report = event.report
        elif isinstance(event, Progress) and on_progress:
            on_progress(event)

    settings = report["settings"]
    fps = settings["fps"]
    output_fps = settings.get("output_fps")
    head = _Rendered(np.empty((0, settings["height"], settings["width"], 3), np.uint8), fps)
    if after:
        head = after._rendered or _Rendered(after.frames, after.fps)
        output_fps = output_fps or after.fps
    sound = head.sound
    if request and sound_field(request):
        sound = getattr(request, str(sound_field(request)))
    chunks.appendleft(head.frames)
    cuts = head.cuts | {len(head.frames) + cut for cut in known_cuts(settings["shots"])}
    rendered = _Rendered(_joined(chunks), fps, cuts, sound)

    video = Video(rendered.frames, fps, report)
    if output_fps and as_rate(output_fps) != as_rate(fps):
        frames, found_cuts = _interpolate(rendered, as_rate(output_fps))
        video = Video(frames, output_fps, interpolated(report, as_rate(output_fps), found_cuts))
    object.__setattr__(video, "_rendered", rendered)
    return video


def _joined(chunks: deque[Pixels]) -> Pixels:
    frames = np.empty((sum(map(len, chunks)), *chunks[0].shape[1:]), np.uint8)
    start = 0
    while chunks:  # each is freed once copied, so that the video is not held twice
        chunk = chunks.popleft()
        frames[start : start + len(chunk)] = chunk
        start += len(chunk)
    return frames


def _interpolate(video: _Rendered, output_rate: Fraction) -> tuple[Pixels, list[int]]:
    """The frames at that rate, and the cuts that were found among them."""
    rate = as_rate(video.fps)
    count, height, width, _ = video.frames.shape
    frames = np.empty((retimed_count(count, rate, output_rate), height, width, 3), np.uint8)
    places = iter(frames)

    def keep(frame: Pixels) -> None:
        next(places)[:] = frame[0]

    with Retimer(keep, (width, height), output_rate) as retimer:
        retimer.feed(Fraction(0), 1 / rate, video.cuts)(video.frames)
        retimer.hold(1 / rate)
    return frames, retimer.found_cuts
