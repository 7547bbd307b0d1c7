"""Write a video that is a user's own, followed by new frames in its size, rate and colours."""

import math
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import ffmpeg

from mutoscope.events import Pixels
from mutoscope.media.containers import Options, Sound, assemble, run_on
from mutoscope.media.delivery import as_rate
from mutoscope.media.files import atomic, scratch
from mutoscope.media.formats import MP4
from mutoscope.media.mp4 import ACCURATE, H264, Write, feeding, raw_input
from mutoscope.media.notes import Notes
from mutoscope.media.retiming import Retimer
from mutoscope.media.source import DECODE_SECONDS, Source, confined, run
from mutoscope.media.stills import stretch

_LOSSLESS = {"vcodec": "libx264", "qp": 0, "preset": "ultrafast"}


def frames_needed(added: int, rate: Fraction, fps: float) -> int:
    """Of the model's, at `fps`, to add so many at `rate`."""
    return math.ceil(round(added * fps / rate, 4))


@contextmanager
def joining(
    path: Path,
    source: Source,
    last: Pixels,
    added: int,
    size: tuple[int, int],
    fps: float,
    notes: Notes | None = None,
    cuts: Container[int] = (),
) -> Iterator[Write]:
    """Give a function that takes the model's frames, of `size` and at `fps`. `last` is the source's last frame."""
    with scratch(path) as folder, atomic(path) as partial:
        folder.mkdir()
        first = stretch(last, *size)
        copy = _can_copy(source, first, folder)
        codec = H264 if copy else _LOSSLESS
        with (
            feeding(_tail(folder / "tail.mp4", source, size, codec)) as write,
            Retimer(write, size, source.rate, numbers=range(1, added + 1)) as retimer,
        ):
            retimer.add(first, Fraction(0))
            step = 1 / as_rate(fps)
            yield retimer.feed(step, step, cuts)
        original = confined(itsoffset=-source.start)
        make_picture = _copied if copy else _encoded
        picture, options = make_picture(folder, source, original["V:0"])
        # The sound ends with the source's picture, so that the new part is silent.
        sound = Sound(source, source.seconds, original)
        assemble(partial, MP4, picture, options, sound, notes() if notes else None)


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


def _copied(folder: Path, source: Source, head: Any) -> tuple[Any, Options]:
    run_on(head.output(f"file:{folder / 'head.mp4'}", format="mp4", vcodec="copy", map_metadata=-1), source)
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
