"""When a video's frames are shown, when it ends, and the rate at which to carry it on."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mutoscope.media.decoding_log import DecodingLog

Times = NDArray[np.float64]
_FASTEST = Fraction(240)
_SLOWEST_VARIABLE = Fraction(16)  # Wan's own. A recording of a still screen has no rate that is worth keeping


class Timing(NamedTuple):
    rate: Fraction
    start: float  # the first frame's time in the file
    times: Times  # of each frame, from the first
    seconds: float  # from the first frame, until the last has been shown for as long as it is held
    steady: bool  # whether every frame, the last included, lasts 1 / rate


def find_timing(log: DecodingLog) -> Timing:
    stamps = np.array([frame.time for frame in log.frames])
    start = float(np.nan_to_num(stamps[0]))
    times = stamps - start
    rate = log.declared_rate or Fraction(25)
    has_timestamps = not np.isnan(times).any() and (len(times) == 1 or times[-1] > 0)
    frames_late = times * float(rate) - np.arange(len(times))
    evenly_spaced = not has_timestamps or bool(np.abs(frames_late).max() <= 0.45)
    if evenly_spaced:
        rate = min(rate, _FASTEST)
        times = np.arange(len(times), dtype=np.float64) / float(rate)
    else:
        rate = _usual_rate(times, rate)

    last_shown = _last_duration(log, stamps) if has_timestamps else 0.0
    if last_shown > 1.5 / rate:
        return Timing(rate, start, times, float(times[-1]) + last_shown, steady=False)
    return Timing(rate, start, times, float(times[-1] + 1 / rate), steady=evenly_spaced)


def _usual_rate(times: Times, declared: Fraction) -> Fraction:
    """That of a variable-rate video while it moves. Pauses would drag an average down."""
    gaps = np.diff(times)
    middle = np.quantile(gaps[gaps > 0], 0.5, method="lower")
    # A mean, since timestamps jitter and are rounded, and pulldown alternates between two gaps.
    rate = 1 / gaps[(gaps >= 0) & (gaps < 1.75 * middle)].mean()
    usual = Fraction(rate).limit_denominator(1001)
    if abs(rate / declared - 1) < 0.01:
        usual = declared
    return min(max(usual, _SLOWEST_VARIABLE), _FASTEST)


def _last_duration(log: DecodingLog, stamps: Times) -> float:
    durations = np.nan_to_num([frame.duration for frame in log.frames])
    if log.is_mp4:
        # Its durations are in decoding order, so with B-frames a hold lands on another frame. Their sum is right.
        return float(durations.sum() - (stamps[-1] - stamps[0]))
    return float(durations[-1])
