"""A finished video in memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mutoscope.events import Done, Event, Frames, Pixels, Progress
from mutoscope.media.files import prepare_output
from mutoscope.media.mp4 import mp4_writer
from mutoscope.report import Report


@dataclass(frozen=True, eq=False)
class Video:
    frames: Pixels = field(repr=False)  # [frames, height, width, 3]
    fps: float
    report: Report

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write an MP4."""
        path = Path(path)
        prepare_output(path)
        with mp4_writer(path, (self.frames.shape[2], self.frames.shape[1]), self.fps) as write:
            write(self.frames)
        return path


def collect(events: Iterable[Event], on_progress: Callable[[Progress], None] | None = None) -> Video:
    chunks: deque[Pixels] = deque()
    for event in events:
        if isinstance(event, Frames):
            chunks.append(event.frames)
        elif isinstance(event, Done):
            report = event.report
        elif isinstance(event, Progress) and on_progress:
            on_progress(event)

    settings = report["settings"]
    frames = np.empty((report["frames"], settings["height"], settings["width"], 3), np.uint8)
    start = 0
    while chunks:  # each is freed once copied, so that the video is not held twice
        chunk = chunks.popleft()
        frames[start : start + len(chunk)] = chunk
        start += len(chunk)
    return Video(frames, settings["fps"], report)
