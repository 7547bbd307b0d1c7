"""The one way from a request to a file, for the command line, batches, workers and Python."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import TYPE_CHECKING

from mutoscope.control import Control
from mutoscope.errors import RenderError
from mutoscope.events import Done, Event, Frames
from mutoscope.extend.folder import ClipFolder
from mutoscope.extend.origin import Continuation, follow_file
from mutoscope.extend.saved import ClipStore
from mutoscope.media.files import discard_partials, prepare_output
from mutoscope.media.joining import joining
from mutoscope.media.mp4 import Write, Writer, mp4_writer
from mutoscope.models.resolve import resolve
from mutoscope.report import Report
from mutoscope.request import VideoRequest

if TYPE_CHECKING:
    from mutoscope.engine import Engine


def render_to_file(
    engine: "Engine",
    request: VideoRequest,
    output: str | os.PathLike[str],
    control: Control | None = None,
    *,
    extend: str | os.PathLike[str] | Continuation | None = None,
    resume: bool | ClipStore = True,
    preview_interval: float | None = None,
    on_event: Callable[[Event], None] | None = None,
    writer: Writer = mp4_writer,
) -> Report:
    """Encode frames as they come. The file appears whole, or not at all.

    `extend` is a video file that the output begins with. With `resume`, finished clips wait in `OUTPUT.clips`
    until the file is whole, so that the same call can go on after an interruption. A storyboard's stay
    there, so that an edit renders only what it changes.
    """
    output = Path(output)
    prepare_output(output)
    if isinstance(extend, str | os.PathLike):
        request, extend = follow_file(engine.spec, request, Path(extend), output)
    store = ClipFolder.beside(output) if resume is True else resume or None

    planned = resolve(engine.spec, request, continuing=extend is not None)
    size = (planned.width, planned.height)
    writing: AbstractContextManager[Write]
    if extend:
        writing = joining(output, extend.source, extend.origin.frames[-1], extend.added, size, planned.fps)
    else:
        writing = writer(output, size, planned.fps)

    origin = extend.origin if extend else None
    events = engine.generate(request, control, after=origin, resume=store, preview_interval=preview_interval)
    with closing(events), writing as write:
        for event in events:
            if isinstance(event, Frames):
                write(event.frames)
            elif isinstance(event, Done):
                report = event.report
            if on_event:
                on_event(event)
        if report["frames"] == 0:
            raise RenderError("it was stopped before its first frame", "cancelled")

    if isinstance(store, ClipFolder) and not planned.shots:
        store.clear()
    elif isinstance(store, ClipFolder) and report["frames"] == planned.num_frames:
        store.clear(keep_used=True)
    if report.get("resumed_clips"):
        discard_partials(output)
    return report
