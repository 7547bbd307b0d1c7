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
from mutoscope.media.source import DECODE_SECONDS, Source, confined, run

_JOIN_SECONDS = 12 * DECODE_SECONDS
_COPIED_SOUND = ("aac", "mp3", "ac3", "eac3", "alac", "opus", "flac")  # which MP4 takes as it is
_LOSSLESS = {"vcodec": "libx264", "qp": 0, "preset": "ultrafast"}
Options = dict[str, Any]  # for ffmpeg's output


def frames_needed(added: int, rate: Fraction, fps: float) -> int:
    """Of the model's, at `fps`, to add so many at `rate`."""
    return math.ceil(round(added * fps / rate, 4))


@contextmanager
def joining(path: Path, source: Source, last: Pixels, added: int, size: tuple[int, int], fps: float) -> Iterator[Write]:
    """Give a function that takes the model's frames, of `size` and at `fps`. `last` is the source's last frame."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as name, atomic(path) as partial:
        folder = Path(name).absolute()
        first = np.asarray(Image.fromarray(last).resize(size, Image.Resampling.LANCZOS))
        copy = _can_copy(source, first, folder)
        codec = H264 if copy else _LOSSLESS
        with feeding(_tail(folder / "tail.mp4", source, size, codec)) as write:
            yield _Retimer(write, first, float(fps / source.rate), added).write
        _join(partial, folder, source, copy)


class _Retimer:
    """Output frame n lies at input frame n * step, between two of which it is blended. `first` is frame 0 of both."""

    def __init__(self, write: Write, first: Pixels, step: float, count: int) -> None:
        self._write = write
        self._step = step
        self._count = count
        self._previous = first
        self._seen = 0
        self._made = 0

    def write(self, frames: Pixels) -> None:
        for frame in frames:
            self._seen += 1
            while self._made < self._count:
                behind = self._seen - (self._made + 1) * self._step  # this frame, in input frames
                if behind <= -1e-3:
                    break
                self._write(_blend(frame, self._previous, behind))
                self._made += 1
            self._previous = frame


def _blend(frame: Pixels, previous: Pixels, share_of_previous: float) -> Pixels:
    if share_of_previous < 1e-3:
        return frame
    difference = previous.astype(np.float32) - frame
    return np.rint(frame + share_of_previous * difference).astype(np.uint8)


def _fitted(frames: Any, source: Source, **conversion: Any) -> Any:
    width, height = source.size
    layout = "yuv444p" if width % 2 or height % 2 else "yuv420p"  # 4:2:0 has no odd sizes
    frames = frames.filter("scale", width, height, out_range=source.colour["range"], flags=ACCURATE, **conversion)
    if conversion and source.colour["range"] == "pc":
        # Straight from RGB to 8 bits of full range, chroma is rounded down, which tints greys green.
        frames = frames.filter("format", f"{layout}16le")
        frames = frames.filter("lutyuv", y="val*256/257", u="val", v="val")  # the way down divides by 256
        frames = frames.filter("scale", flags=ACCURATE, sws_dither="none")
    frames = frames.filter("format", layout).filter("setparams", **source.colour)
    return frames.filter("setsar", str(source.aspect))


def _tail(path: Path, source: Source, size: tuple[int, int], codec: Options) -> Any:
    frames = _fitted(raw_input(size, source.rate), source, out_color_matrix=source.matrix)
    return frames.output(f"file:{path}", format="mp4", **codec)


def _can_copy(source: Source, frame: Pixels, folder: Path) -> bool:
    """Whether its H.264 headers are those that the new frames will get, as in Mutoscope's own videos."""
    if not source.steady or not source.upright:
        return False
    trial = folder / "trial.mp4"
    height, width = frame.shape[:2]
    with feeding(_tail(trial, source, (width, height), H264)) as write:
        write(frame[None])
    our_headers, _ = _packets(trial)
    its_headers, stored_frames = _packets(source.path)
    return its_headers == our_headers and stored_frames == source.frames


def _packets(path: Path) -> tuple[list[str], int]:
    """What identifies the video's headers, and how many frames it stores."""
    graph = confined()["V:0"].output("pipe:", format="framecrc", vcodec="copy")
    text = run(graph, path, DECODE_SECONDS).stdout.decode()
    headers = re.findall(r"^#(?:extradata|tb|sar|codec_id) .*", text, re.M)
    return headers, len(re.findall("^0,", text, re.M))


def _join(target: Path, folder: Path, source: Source, copy: bool) -> None:
    original = confined(itsoffset=-source.start)
    make_picture = _copied if copy else _encoded
    picture, options = make_picture(folder, source, original["V:0"])
    streams = [picture]
    if source.sound:
        streams.append(original["a:0"])
        options |= _sound_options(source)
    options |= {"format": "mp4", "movflags": "+faststart", "map_metadata": -1}
    _run(ffmpeg.output(*streams, f"file:{target.absolute()}", **options), source)


def _sound_options(source: Source) -> Options:
    """The sound ends with the source's picture, so that the new part is silent."""
    end = f"{source.seconds:.6f}"
    if source.sound in _COPIED_SOUND:
        # Despite its name, this filter only drops whole packets here.
        return {"acodec": "copy", "bsf:a": rf"noise=amount=0:drop=gte(pts*tb\,{end})"}
    return {"acodec": "aac", "audio_bitrate": "192k", "af": f"atrim=end={end}"}


def _copied(folder: Path, source: Source, head: Any) -> tuple[Any, Options]:
    _run(head.output(f"file:{folder / 'head.mp4'}", format="mp4", vcodec="copy", map_metadata=-1), source)
    (folder / "parts").write_text(f"file head.mp4\nduration {source.seconds:.6f}\nfile tail.mp4\n")
    return ffmpeg.input(f"file:{folder / 'parts'}", format="concat", auto_convert=0)["v"], {"vcodec": "copy"}


def _encoded(folder: Path, source: Source, head: Any) -> tuple[Any, Options]:
    """The source stays in YUV throughout, so its colours cannot shift."""
    conversion = {} if source.yuv else {"out_color_matrix": "bt709"}
    head = _fitted(source.as_shown(head), source, **conversion)
    tail = _fitted(ffmpeg.input(f"file:{folder / 'tail.mp4'}")["v"], source)
    frames = ffmpeg.concat(head, tail)
    options = {**H264, "crf": 12}
    if source.steady:
        frames = frames.filter("settb", str(1 / source.rate)).setpts("N")
        return frames, options | {"r": str(source.rate), "fps_mode": "cfr"}
    # `concat` only guesses where the source ends, so the new frames are given their times.
    new_time = f"{source.seconds:.6f}+(N-{source.frames})/({source.rate})"
    frames = frames.setpts(f"if(lt(N,{source.frames}),PTS,({new_time})/TB)")
    # With B-frames, uneven durations end up on the wrong frames, and players misjudge the length.
    return frames, options | {"fps_mode": "passthrough", "enc_time_base:v": "1/90000", "bf": 0}


def _run(graph: Any, source: Source) -> None:
    result = run(graph, source.path, _JOIN_SECONDS)
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip()[:500]
        raise RenderError(f"ffmpeg could not join the video: {reason}", "encoding_failed")
