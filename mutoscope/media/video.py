"""A finished video in memory."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mutoscope.events import Event, Frames, Pixels, Progress
from mutoscope.media.files import prepare_output
from mutoscope.media.mp4 import mp4_writer
from mutoscope.request import ResolvedRequest


@dataclass(frozen=True, eq=False)
class Video:
    frames: Pixels = field(repr=False)  # [frames, height, width, 3]
    fps: float
    report: dict[str, Any]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write an MP4."""
        path = Path(path)
        prepare_output(path)
        with mp4_writer(path, (self.frames.shape[2], self.frames.shape[1]), self.fps) as write:
            write(self.frames)
        return path


def collect(
    events: Iterable[Event], request: ResolvedRequest, on_progress: Callable[[Progress], None] = lambda _: None
) -> Video:
    frames = np.empty((request.num_frames, request.height, request.width, 3), np.uint8)
    for event in events:
        if isinstance(event, Progress):
            on_progress(event)
        elif isinstance(event, Frames):
            frames[event.start : event.start + len(event.frames)] = event.frames
        else:
            report = event.report
    return Video(frames, request.fps, report)
