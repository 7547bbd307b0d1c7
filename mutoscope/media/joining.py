"""Write a video that is a user's own, followed by new frames in its size, rate and colours."""

import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import ffmpeg
import numpy as np
from PIL import Image

from mutoscope.errors import RenderError
from mutoscope.events import Pixels
from mutoscope.media.files import atomic
from mutoscope.media.mp4 import ACCURATE, H264, Write, feeding, raw_input
from mutoscope.media.source import DECODE_SECONDS, Source, confined, matrix, run

_JOIN_SECONDS = 12 * DECODE_SECONDS
_PLAYABLE = ("aac", "mp3", "ac3", "eac3", "alac", "opus", "flac")  # sound that MP4 takes as it is


def frames_needed(added: int, rate: Fraction, fps: float) -> int:
    """Of the model's, at `fps`, to add so many at `rate`."""
    return math.ceil(round(added * fps / rate, 4))


@contextmanager
def joining(path: Path, source: Source, last: Pixels, added: int, size: tuple[int, int], fps: float) -> Iterator[Write]:
    """Give a function that takes the model's frames, of `size` and at `fps`. `last` is the source's last frame."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as name, atomic(path) as partial:
        folder, first = Path(name).absolute(), np.asarray(Image.fromarray(last).resize(size, Image.Resampling.LANCZOS))
        with feeding(_tail(folder / "trial.mp4", source, size, H264)) as write:
            write(first[None])
        # With the same H.264 headers, as Mutoscope's own videos have, the source is copied bit for bit.
        header = _packets(folder / "trial.mp4")[0]
        copy = source.steady and source.upright and _packets(source.path) == (header, source.frames)
        lossless = {"vcodec": "libx264", "qp": 0, "preset": "ultrafast"}
        with feeding(_tail(folder / "tail.mp4", source, size, H264 if copy else lossless)) as write:
            yield _retimed(write, first, float(fps / source.rate), added)
        original = confined(itsoffset=-source.start)
        video, options = (_copied if copy else _encoded)(folder, source, original["V:0"])
        streams = [video]
        if source.sound:
            streams.append(original["a:0"])
            options |= {"acodec": "copy"} if source.sound in _PLAYABLE else {"acodec": "aac", "audio_bitrate": "192k"}
        target = f"file:{partial.absolute()}"
        _run(ffmpeg.output(*streams, target, format="mp4", movflags="+faststart", map_metadata=-1, **options), source)


def _retimed(write: Write, first: Pixels, step: float, count: int) -> Write:
    """Output frame n lies at input frame n * step, between two of which it is blended. `first` is frame 0 of both."""
    previous, seen, made = first, 0, 0

    def take(frames: Pixels) -> None:
        nonlocal previous, seen, made
        for frame in frames:
            seen += 1
            while made < count and (behind := seen - (made + 1) * step) > -1e-3:
                mixed = frame if behind < 1e-3 else np.rint(frame + behind * (previous.astype(np.float32) - frame))
                write(mixed.astype(np.uint8))
                made += 1
            previous = frame

    return take


def _fitted(frames: Any, source: Source, **conversion: Any) -> Any:
    layout = "yuv444p" if source.size[0] % 2 or source.size[1] % 2 else "yuv420p"  # 4:2:0 has no odd sizes
    frames = frames.filter("scale", *source.size, out_range=source.colour["range"], flags=ACCURATE, **conversion)
    return frames.filter("format", layout).filter("setparams", **source.colour).filter("setsar", str(source.aspect))


def _tail(path: Path, source: Source, size: tuple[int, int], codec: dict[str, Any]) -> Any:
    frames = _fitted(raw_input(size, source.rate), source, out_color_matrix=matrix(source.colour, source.size))
    return frames.output(f"file:{path}", format="mp4", **codec)


def _packets(path: Path) -> tuple[list[str], int]:
    """What identifies the video's headers, and how many frames it stores."""
    text = run(
        confined()["V:0"].output("pipe:", format="framecrc", vcodec="copy"), path, DECODE_SECONDS
    ).stdout.decode()
    return re.findall(r"^#(?:extradata|tb|sar|codec_id) .*", text, re.M), len(re.findall("^0,", text, re.M))


def _copied(folder: Path, source: Source, head: Any) -> tuple[Any, dict[str, Any]]:
    _run(head.output(f"file:{folder / 'head.mp4'}", format="mp4", vcodec="copy", map_metadata=-1), source)
    (folder / "parts").write_text(f"file head.mp4\nduration {source.seconds:.6f}\nfile tail.mp4\n")
    return ffmpeg.input(f"file:{folder / 'parts'}", format="concat", auto_convert=0)["v"], {"vcodec": "copy"}


def _encoded(folder: Path, source: Source, head: Any) -> tuple[Any, dict[str, Any]]:
    """The source stays in YUV throughout, so its colours cannot shift."""
    conversion = {} if source.yuv else {"out_color_matrix": "bt709"}
    tail = _fitted(ffmpeg.input(f"file:{folder / 'tail.mp4'}")["v"], source)
    frames = ffmpeg.concat(_fitted(head, source, **conversion), tail)
    options = {**H264, "crf": 12}
    if not source.steady:
        return frames, options | {"fps_mode": "passthrough", "enc_time_base:v": "1/90000"}
    return frames.filter("settb", str(1 / source.rate)).setpts("N"), options | {
        "r": str(source.rate),
        "fps_mode": "cfr",
    }


def _run(graph: Any, source: Source) -> None:
    result = run(graph, source.path, _JOIN_SECONDS)
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip()[:500]
        raise RenderError(f"ffmpeg could not join the video: {reason}", "encoding_failed")
