"""What a request's file holds, as against what the model renders. It is known before anything is rendered."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from mutoscope.errors import RequestError
from mutoscope.media.formats import FORMATS, MP4, Format
from mutoscope.media.source import Source
from mutoscope.report import Report
from mutoscope.request import ResolvedRequest, VideoRequest


class Delivery(NamedTuple):
    format: Format
    size: tuple[int, int]
    rate: Fraction
    frames: int
    seconds: float
    joined: bool = False  # to a source that keeps its own timing and encoding

    def output(self) -> dict[str, Any]:
        """As a job's row holds it."""
        return {"size": "{}x{}".format(*self.size), "frames": self.frames, "seconds": self.seconds}


def as_rate(fps: float | Fraction) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def retimed_count(frames: int, rate: Fraction, output_rate: Fraction) -> int:
    """How many frames at `output_rate` begin while those at `rate` last."""
    return math.ceil(frames * output_rate / rate)


def steady_count(source: Source) -> int:
    """Its frames, once each lasts 1 / rate."""
    if source.steady:
        return source.frames
    return max(1, round(source.seconds * source.rate))


def plan_delivery(
    request: ResolvedRequest, source: Source | None = None, added: int = 0, format: Format | None = None
) -> Delivery:
    """An extension has a `source`, and `added` frames at its rate. Refuses what the format cannot hold."""
    format = format or FORMATS[request.output_format or MP4.name]
    if source is None:
        size = (request.width, request.height)
        rate = as_rate(request.fps)
        frames = request.num_frames
    else:
        size = source.size
        rate = source.rate
        frames = steady_count(source) + added

    output_rate = as_rate(request.output_fps or rate)
    check_rate(format, output_rate)
    if source and format == MP4 and (request.output_fps is None or (source.steady and output_rate == rate)):
        return Delivery(format, size, rate, source.frames + added, source.seconds + float(added / rate), joined=True)
    frames = retimed_count(frames, rate, output_rate)
    return Delivery(format, size, output_rate, frames, float(frames / output_rate))


def check_rate(format: Format, rate: Fraction) -> None:
    if format.max_fps and rate > format.max_fps:
        limit = f"{format.name} plays at up to {format.max_fps} fps, not {float(rate):.5g}"
        raise RequestError(f"{limit}; set a lower one, or choose another format", "output_fps")


def check_stream(request: VideoRequest) -> None:
    """A stream's frames go out as the model makes them."""
    advice = "`mutoscope stream` applies it to the file that it saves"
    if request.output_fps or request.enable_frame_interpolation or request.frame_interpolation_exp:
        raise RequestError(f"a stream is sent at the model's own rate; {advice}", "output_fps")
    if request.output_format not in (None, MP4.name):
        raise RequestError(f"a stream is recorded as mp4; {advice}", "output_format")


def check_readable(settings: Mapping[str, Any], job_id: str) -> None:
    """Before a job's video is extended or restyled."""
    if settings.get("output_format") == "png":
        advice = 'repeat it with {"from": ID, "output_format": "mov"}, and use that job'
        raise RequestError(f"{job_id} is a zip of PNG frames, which is not read as a video; {advice}", "video")


def known_cuts(shots: list[dict[str, Any]] | None) -> set[int]:
    """The frames at which a storyboard's resolved shots begin afresh."""
    cuts = set()
    start = 0
    for shot in shots or ():
        if shot["cut"] or shot["input_reference"] is not None:
            cuts.add(start)
        start += shot["num_frames"]
    return cuts


def sound_field(request: VideoRequest) -> str | None:
    """The field of the video whose sound is kept: one that is restyled, or painted into."""
    if request.input_video is not None:
        return "input_video"
    if request.control_video is not None and request.mask is not None:
        return "control_video"
    return None


def interpolated(report: Report, output_rate: Fraction, found_cuts: list[int]) -> Report:
    """The engine's report, counting frames at the output's rate."""
    rate = as_rate(report["settings"]["fps"])
    changed = report.copy()
    changed["frames"] = retimed_count(report["frames"], rate, output_rate)
    changed["warnings"] = remaining_warnings(report)
    changed["interpolation"] = {
        "fps": float(output_rate),
        "rendered_frames": report["frames"],
        "found_cuts": found_cuts,
    }
    if "shots" in report:
        changed["shots"] = []
        for shot in report["shots"]:
            start = retimed_count(shot["start"], rate, output_rate)
            end = retimed_count(shot["start"] + shot["frames"], rate, output_rate)
            changed["shots"].append({**shot, "start": start, "frames": end - start})
    return changed


def remaining_warnings(report: Report) -> list[str]:
    """The engine says that it does not interpolate, for those who take its frames as they are."""
    return [text for text in report["warnings"] if not text.startswith("output_fps is ignored")]
