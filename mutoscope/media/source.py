"""A video from a user. ffmpeg gets it as an open file, and can open nothing else: no playlist, path or URL."""

import re
import subprocess
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import ffmpeg
import numpy as np

from mutoscope.errors import RequestError
from mutoscope.events import Pixels
from mutoscope.media.mp4 import ACCURATE, BT709, command

MAX_PIXELS = 4096 * 2304
MAX_FRAMES = 40_000
DECODE_SECONDS = 120.0
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif"
_LINE = r"^\[Parsed_showinfo_\d+ @ \w+\] "
_MATRICES = ("bt709", "fcc", "bt470bg", "smpte170m", "smpte240m", "bt2020nc")


def confined(max_pixels: int = 2 * MAX_PIXELS, **options: Any) -> Any:
    """The input for `run`'s file."""
    limits = {"protocol_whitelist": "fd", "format_whitelist": _CONTAINERS, "max_pixels": max_pixels}
    return ffmpeg.input("fd:", **limits, **options)


def run(graph: Any, path: Path, seconds: float, level: str = "error") -> subprocess.CompletedProcess[bytes]:
    try:
        with path.open("rb") as file:
            arguments = command(graph.global_args("-nostats"), level)
            return subprocess.run(arguments, stdin=file, capture_output=True, timeout=seconds, start_new_session=True)
    except subprocess.TimeoutExpired:
        raise RequestError(f"decoding it took over the limit of {seconds:g} s; use a shorter part", "video") from None


@dataclass(frozen=True)
class Source:
    path: Path
    size: tuple[int, int]  # upright
    aspect: Fraction  # of a pixel
    rate: Fraction
    frames: int
    start: float
    seconds: float
    steady: bool  # whether its frames are evenly spaced
    upright: bool  # stored so, and not turned by metadata
    colour: dict[str, str]  # its tags, some of which may be "unknown"
    yuv: bool
    sound: str | None  # the codec

    def last_frame(self, seconds: float = DECODE_SECONDS) -> Pixels:
        frames = confined()["V:0"].trim(start_frame=self.frames - 1)
        conversion = {"in_color_matrix": matrix(self.colour, self.size)} if self.yuv else {}
        frames = frames.filter("scale", *self.size, flags=ACCURATE, **conversion).filter("format", "rgb24")
        data = run(
            frames.output("pipe:", format="rawvideo", vframes=1, fps_mode="passthrough"), self.path, seconds
        ).stdout
        if len(data) != 3 * self.size[0] * self.size[1]:
            raise RequestError("its last frame cannot be decoded", "video")
        return np.frombuffer(data, np.uint8).reshape(self.size[1], self.size[0], 3)


def matrix(colour: dict[str, str], size: tuple[int, int]) -> str:
    """Where it is untagged, players go by the size."""
    if colour["colorspace"] in _MATRICES:
        return colour["colorspace"]
    return "bt709" if size[0] >= 1280 or size[1] > 576 else "smpte170m"


def probe(path: Path, seconds: float = DECODE_SECONDS) -> Source:
    """Decodes all of it, so that a damaged video is refused before anything is rendered."""
    if not path.is_file():
        raise RequestError(f"there is no file {str(path)[:200]!r}", "video")
    frames = confined()["V:0"].filter("showinfo", checksum=0)
    result = run(
        frames.output("-", format="null", vframes=MAX_FRAMES + 1, fps_mode="passthrough"), path, seconds, "level+info"
    )
    log = result.stderr.decode(errors="replace").replace("[info] ", "")
    shown = re.findall(
        _LINE + r"n: *\d+ pts: *\S+ pts_time:(\S+) .*?fmt:(\w+) .*?sar:(\d+)/(\d+) s:(\d+)x(\d+)", log, re.M
    )
    _check(log, shown, result.returncode)

    _, layout, *numbers = shown[0]
    across, down, width, height = map(int, numbers)
    times = np.array([float("nan" if row[0] == "NOPTS" else row[0]) for row in shown])
    rate, steady = _rate(log, times)
    tags = re.search(_LINE + r"color_range:(\S+) color_space:(\S+) color_primaries:(\S+) color_trc:(\S+)", log, re.M)
    yuv = layout.startswith(("yuv", "nv", "p0", "uyvy", "yuyv"))
    colour = dict(BT709)
    if yuv and tags:
        known = ("unknown" if tag == "reserved" else tag for tag in tags.groups())
        colour = dict(zip(("range", "colorspace", "color_primaries", "color_trc"), known, strict=True))
        colour["range"] = "pc" if colour["range"] == "pc" or layout.startswith("yuvj") else "tv"
    sound = re.search(r"^ +Stream #0:\d+\S*: Audio: (\w+)", log, re.M)
    return Source(
        path,
        (width, height),
        Fraction(across or 1, down or 1),
        rate,
        len(shown),
        float(np.nan_to_num(times[0])),
        float(len(shown) / rate if steady else times[-1] - times[0] + 1 / rate),
        steady,
        not re.search("display ?matrix", log, re.I),
        colour,
        yuv,
        sound[1] if sound else None,
    )


def _check(log: str, shown: list[tuple[str, ...]], status: int) -> None:
    if "exceeds specified max pixel count" in log or any(int(row[4]) * int(row[5]) > MAX_PIXELS for row in shown):
        raise RequestError(f"its frames are over the limit of {MAX_PIXELS} pixels (4096x2304)", "video")
    if not shown:
        raise RequestError(
            "not a video that can be decoded (MP4, MOV, WebM, MKV, AVI, MPEG, FLV, Ogg, WMV or GIF)", "video"
        )
    if len(shown) > MAX_FRAMES:
        raise RequestError(f"it is over the limit of {MAX_FRAMES} frames", "video")
    if len({row[4:] for row in shown}) > 1:
        raise RequestError("its size changes partway; convert it to one size first", "video")
    damage = re.search(r"partial file|File ended prematurely|corrupt (input packet|decoded frame)|Decoding error", log)
    if status or damage:
        raise RequestError(f"it is damaged or cut short ({damage[0] if damage else 'ffmpeg gave up'})", "video")


def _rate(log: str, times: Any) -> tuple[Fraction, bool]:
    """The declared rate if the frames keep to it, and otherwise their average."""
    declared = re.search(_LINE + r"config in time_base: \S+ frame_rate: ([1-9]\d*/[1-9]\d*)", log, re.M)
    rate = Fraction(declared[1]) if declared else Fraction(25)
    late = (times - times[0]) * float(rate) - np.arange(len(times))
    if not np.abs(late).max() > 0.45 or times[-1] <= times[0]:  # also if it has no timestamps
        return min(rate, Fraction(240)), True
    return Fraction(float(np.clip((len(times) - 1) / (times[-1] - times[0]), 1, 240))).limit_denominator(1001), False
