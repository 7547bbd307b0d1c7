"""From the model's frames to the file: interpolation, joining to a source, and the encoder, beside the render."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from mutoscope.events import Pixels
from mutoscope.media.delivery import (
    Delivery,
    as_rate,
    interpolated,
    known_cuts,
    remaining_warnings,
    retimed_count,
    sound_field,
    steady_count,
)
from mutoscope.media.footage import opened
from mutoscope.media.joining import joining
from mutoscope.media.mp4 import Write, Writer
from mutoscope.media.notes import notes_of
from mutoscope.media.reader import reading
from mutoscope.media.retiming import Retimer
from mutoscope.media.source import Source
from mutoscope.media.stills import stretch
from mutoscope.media.threads import in_background
from mutoscope.media.writers import open_writer
from mutoscope.report import Report
from mutoscope.request import ResolvedRequest


class Finisher:
    """Write frames in one of its blocks, and set `report` before that ends."""

    def __init__(self, request: ResolvedRequest, path: Path, delivery: Delivery) -> None:
        self.report: Report = {}
        self._request = request
        self._path = path
        self._delivery = delivery
        self._size = (request.width, request.height)
        self._step = 1 / as_rate(request.fps)
        self._cuts = known_cuts([dict(shot) for shot in request.shots or ()])
        self._notes = None if request.embed_settings is False else lambda: notes_of(self.report)
        self._found_cuts: list[int] = []
        self._frames_of_source = 0
        self._warnings: list[str] = []

    @contextmanager
    def writing(self) -> Iterator[Write]:
        format, size, rate, *_ = self._delivery
        with ExitStack() as stack:
            sound = None
            field = sound_field(self._request)
            if field:
                sound = self._with_sound(stack.enter_context(opened(getattr(self._request, field), field)))
            write = stack.enter_context(open_writer(self._path, format, size, rate, self._notes, sound))
            write = stack.enter_context(self._retiming(write))
            yield stack.enter_context(in_background(write, size))

    @contextmanager
    def writing_with(self, writer: Writer) -> Iterator[Write]:
        """Through a caller's own writer, on the caller's thread."""
        with writer(self._path, self._size, float(self._delivery.rate)) as write, self._retiming(write) as retime:
            yield retime

    @contextmanager
    def extending(self, source: Source, last: Pixels, added: int) -> Iterator[Write]:
        """The file begins with `source`, whose last frame is `last`."""
        if not self._delivery.joined:
            with self._converting(source) as write:
                yield write
            return
        fps = self._request.fps
        with (
            joining(self._path, source, last, added, self._size, fps, self._notes, self._cuts) as write,
            in_background(write, self._size) as enqueue,
        ):
            yield enqueue

    def delivered(self) -> Report:
        """Once the file is whole: the report, counting the frames that it holds."""
        report = self.report
        if self._request.output_fps and not self._delivery.joined:
            report = interpolated(report, self._delivery.rate, self._found_cuts)
            if self._frames_of_source and self.report["frames"] == self._request.num_frames:
                report["frames"] = self._delivery.frames - self._frames_of_source
        return {**report, "warnings": remaining_warnings(report) + self._warnings}

    @contextmanager
    def _retiming(self, write: Write) -> Iterator[Write]:
        if self._delivery.rate * self._step == 1:
            yield write
            return
        with Retimer(write, self._size, self._delivery.rate) as retimer:
            self._found_cuts = retimer.found_cuts
            yield retimer.feed(Fraction(0), self._step, self._cuts)
            retimer.hold(self._step)

    @contextmanager
    def _converting(self, source: Source) -> Iterator[Write]:
        """All of the video is encoded anew, at one rate. The source's part is done while the model renders."""
        format, size, rate, frames, *_ = self._delivery
        count = steady_count(source)
        self._frames_of_source = retimed_count(count, source.rate, rate)
        with (
            open_writer(self._path, format, size, rate, self._notes, self._with_sound(source), like=source) as write,
            Retimer(write, size, rate, range(frames)) as retimer,
        ):
            self._found_cuts = retimer.found_cuts
            feed = retimer.feed((count - 1) / source.rate + self._step, self._step, self._cuts)

            def write_stretched(frames: Pixels) -> None:
                for frame in frames:
                    feed(stretch(frame, *size)[None])

            with (
                closing(_passing(source, retimer)) as head,
                in_background(write_stretched, self._size, head) as enqueue,
            ):
                yield enqueue
            retimer.hold(max(self._step, 1 / source.rate))

    def _with_sound(self, source: Source) -> Source | None:
        format = self._delivery.format
        if source.sound and not format.has_sound:
            self._warnings.append(f"the sound is left out: {format.name} cannot hold any")
        return source if source.sound else None


def _passing(source: Source, retimer: Retimer) -> Generator[None, None, None]:
    """Adds a frame of the source at each step. HDR is not tone-mapped, as the model's frames follow it as it is."""
    plain = replace(source, colour=source.colour | {"color_trc": "unknown"})
    with reading(plain, source.size, float(source.rate), (1.0, 1.0), "video") as reader:
        for number in range(steady_count(source)):
            retimer.add(reader.window(number, 1)[0], number / source.rate)
            yield


def convert(source: Source, path: Path, delivery: Delivery, notes: str | None) -> None:
    """Write a video that is already whole in another format, or at another rate."""
    with (
        open_writer(path, delivery.format, source.size, delivery.rate, lambda: notes) as write,
        Retimer(write, source.size, delivery.rate) as retimer,
    ):
        for _ in _passing(source, retimer):
            pass
        retimer.hold(1 / source.rate)
