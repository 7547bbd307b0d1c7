"""The one way from a request to a file, for the command line, batches, workers and Python."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mutoscope.control import Control
from mutoscope.errors import RenderError, RequestError
from mutoscope.events import Done, Event, Frames
from mutoscope.extend.folder import ClipFolder
from mutoscope.extend.origin import Continuation, follow_file
from mutoscope.extend.saved import ClipStore
from mutoscope.media.delivery import Delivery, plan_delivery
from mutoscope.media.files import discard_partials, prepare_output
from mutoscope.media.finishing import Finisher
from mutoscope.media.footage import file_digest
from mutoscope.media.formats import MP4
from mutoscope.media.mp4 import Write, Writer
from mutoscope.media.writers import prepare_video, written_path
from mutoscope.models.resolve import resolve
from mutoscope.report import Report
from mutoscope.request import ResolvedRequest, VideoRequest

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
    writer: Writer | None = None,
) -> Report:
    """Encode frames as they come. The file appears whole, or not at all. Its extension gives its format.

    `extend` is a video file that the output begins with. With `resume`, finished clips wait in `OUTPUT.clips`
    until the file is whole, so that the same call can go on after an interruption. A storyboard's stay
    there, so that an edit renders only what it changes.
    """
    output = Path(output)
    if isinstance(extend, str | os.PathLike):
        request, extend = follow_file(engine.spec, request, Path(extend), output)
    planned = resolve(engine.spec, request, continuing=extend is not None)
    if writer and not extend:
        prepare_output(output)
        delivery = plan_delivery(planned, format=MP4)  # the writer decides what the file is
    else:
        delivery = prepare_delivery(planned, output, extend)
    target = written_path(output, delivery.format)
    store = ClipFolder.beside(target) if resume is True else resume or None

    finisher = Finisher(planned, output, delivery)
    writing: AbstractContextManager[Write]
    if extend:
        writing = finisher.extending(extend.source, extend.origin.frames[-1], extend.added)
    elif writer:
        writing = finisher.writing_with(writer)
    else:
        writing = finisher.writing()

    origin = extend.origin if extend else None
    events = engine.generate(request, control, after=origin, resume=store, preview_interval=preview_interval)
    with closing(events), writing as write:
        for event in events:
            if isinstance(event, Done):
                finisher.report = _naming_source(event.report, extend)
                continue
            if isinstance(event, Frames):
                write(event.frames)
            if on_event:
                on_event(event)
        if finisher.report["frames"] == 0:
            raise RenderError("it was stopped before its first frame", "cancelled")

    if isinstance(store, ClipFolder) and not planned.shots:
        store.clear()
    elif isinstance(store, ClipFolder) and finisher.report["frames"] == planned.num_frames:
        store.clear(keep_used=True)
    report = finisher.delivered()
    if report.get("resumed_clips"):
        discard_partials(target)
    if on_event:
        on_event(Done(report))
    return report


def prepare_delivery(request: ResolvedRequest, output: Path, extend: Continuation | None = None) -> Delivery:
    """Refuses an output that cannot be written as asked. It needs no model."""
    format = prepare_video(output, request.output_format)
    for field, file in request._videos().items():
        with suppress(OSError, RuntimeError):  # no such file, or a data URL
            if not isinstance(file, bytes) and output.samefile(Path(file).expanduser()):
                raise RequestError(f"is the {field} itself; give another name, so that the original is kept", "output")
    if extend:
        return plan_delivery(request, extend.source, extend.added, format)
    return plan_delivery(request, format=format)


def _naming_source(report: Report, extend: Continuation | None) -> Report:
    if extend is None or "made_with" not in report:
        return report
    source = {"video": file_digest(extend.source.path, "video"), "frames": extend.added}
    return {**report, "made_with": report["made_with"] | {"continues": source}}
