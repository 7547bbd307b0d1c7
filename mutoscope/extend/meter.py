"""Measure a video clip by clip, and say which clip strays. Figures are in levels of 255."""

from typing import Any

import numpy as np

from mutoscope.events import Pixels

_ROWS = 128  # of a frame, that are looked at
_LEVELS = 8  # a change of brightness or colour that shows
_RATIOS = {"contrast": (0.8, 1.25), "sharpness": (0.75, 1.33), "motion": (0.4, 2.5)}
_SEAM = 2.5  # times the usual difference between frames
_FEW = 8  # frames, too few to judge motion by


class Meter:
    def __init__(self) -> None:
        self._frames: list[Any] = []  # for each: red, green, blue, contrast, sharpness, difference from the last
        self._clips: list[tuple[int, str]] = []
        self._previous: Any = None

    def begin(self, prompt: str) -> None:
        self._clips.append((len(self._frames), prompt))

    def follow(self, frame: Pixels) -> None:
        """The frame before the first, in a video that is continued."""
        self._previous = _sampled(frame)[0]

    def add(self, frames: Pixels) -> None:
        for frame in frames:
            rows, below = _sampled(frame)
            planes = rows.reshape(3, -1)
            sharpness = np.sqrt(np.square(np.diff(rows)).mean() + np.square(below - rows).mean())
            change = np.nan if self._previous is None else np.abs(rows - self._previous).mean()
            self._frames.append(np.array([*planes.mean(1), planes.std(1).mean(), sharpness, change]))
            self._previous = rows

    def report(self) -> dict[str, Any] | None:
        if not self._frames:
            return None
        table = np.stack(self._frames)
        ends = [start for start, _ in self._clips[1:]] + [len(table)]
        spans = [(start, end, prompt) for (start, prompt), end in zip(self._clips, ends, strict=True) if end > start]
        clips = [
            {"clip": n, "start": a, "frames": b - a, **_summary(table[a:b])} for n, (a, b, _) in enumerate(spans, 1)
        ]
        warnings, reference = [], clips[0]
        for index, clip in enumerate(clips):
            if index and spans[index][2] != spans[index - 1][2]:
                reference = clip  # a new prompt is meant to look different
            found = _strays(clip, reference)
            clip["strays"] = bool(found)
            warnings += [f"clip {clip['clip']}: {text}" for text in found]
        edge = max(1, round(0.15 * len(table)))
        shift = table[-edge:, :3].mean(0) - table[:edge, :3].mean(0)
        return {"clips": clips, "colour_shift": shift.round(2).tolist(), "warnings": warnings}


def _sampled(frame: Pixels) -> tuple[Any, Any]:
    """Some rows, and the row below each, as [3, rows, width]."""
    step = max(1, len(frame) // _ROWS)
    rows, below = (x.transpose(2, 0, 1).astype(np.float32, order="C") for x in (frame[:-1:step], frame[1::step]))
    return rows, below


def _summary(rows: Any) -> dict[str, Any]:
    means, seam = rows[:, :5].mean(0), rows[0, 5]
    return {
        "brightness": round(float(means[:3] @ [0.2126, 0.7152, 0.0722]), 2),
        "colour": means[:3].round(2).tolist(),
        "contrast": round(float(means[3]), 2),
        "sharpness": round(float(means[4]), 2),
        "motion": round(float(np.median(rows[1:, 5])), 2) if len(rows) > 1 else None,
        "seam_jump": None if np.isnan(seam) else round(float(seam), 2),
    }


def _strays(clip: dict[str, Any], reference: dict[str, Any]) -> list[str]:
    found, other = [], f"clip {reference['clip']}"
    brighter = clip["brightness"] - reference["brightness"]
    if abs(brighter) > _LEVELS:
        found.append(f"brightness is {abs(brighter):.0f} levels {'above' if brighter > 0 else 'below'} that of {other}")
    if (tint := np.abs(np.subtract(clip["colour"], reference["colour"]) - brighter).max()) > _LEVELS:
        found.append(f"colour is {tint:.0f} levels from that of {other}")
    for name, (low, high) in _RATIOS.items():
        if min(clip["frames"], reference["frames"]) < _FEW or abs(clip[name] - reference[name]) < 0.5:
            continue
        if not low * reference[name] <= clip[name] <= high * reference[name]:
            found.append(f"{name} is {clip[name]:.1f}, against {reference[name]:.1f} in {other}")
    usual = max(clip["motion"] or 0, reference["motion"] or 0, 0.5)
    if (clip["seam_jump"] or 0) > _SEAM * usual:
        found.append(f"the jump at its seam is {clip['seam_jump'] / usual:.1f} times the usual change between frames")
    return found
