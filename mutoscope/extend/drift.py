"""Undo a chain's drift in colour and contrast. Frames are [height, width, 3] in 0..1; the rest is in levels of 255.

Tracking tells a change of colour from a change of view. But a scene's light changes too. What marks drift out is
that it repeats: a model adds much the same to every clip. So only the steady part of the changes is undone at once.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mutoscope.media.backdrop import Backdrop, find_backdrop
from mutoscope.media.matching import Match, can_track, cell_colours, match, match_in_place, same_view, thumbnail
from mutoscope.media.tone import Tone

_STEP = 4  # frames between those that are matched
_HISTORY = 16  # clips
_UNSURE = 0.2  # a steady change below this, in one clip, may be the tracking's own
_WANDER = 1.0  # a clip this near to the steady drift has only wandered. At twice this, its light has changed
_MAX_DRIFT = 12.0  # in one clip. More is a change of scene, however steady
_EVIDENCE = 2.5  # each clip vouches for this much of it: two clips can agree by chance
_MAX_GAIN = 0.25  # either way, in one clip's correction
# A clip's change. These are small, so they are kept as [gain - 1, offset], which can be added up.
_CHANGE = np.dtype([("frames", int), ("measured", float, (2, 3)), ("undone", float, (2, 3))])
Samples = dict[int, Any]  # thumbnails, by their frames' numbers


class DriftCorrector:
    def __init__(self, strength: float) -> None:
        self._strength = strength if can_track() else 0
        self.restore({})

    def state(self) -> dict[str, Any]:
        """Arrays, for `restore`."""
        state = {"history": self._history, "key_frame": self._key_frame, "backdrop": self._backdrop}
        return {name: np.asarray(value) for name, value in state.items() if value is not None}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._history = state.get("history", np.zeros(0, _CHANGE))
        self._key_frame = state.get("key_frame")  # the oldest frame that still shows the same view
        self._backdrop = Backdrop(*state["backdrop"]) if "backdrop" in state else None

    def observe(self, frames: Sequence[Any]) -> None:
        """A clip that continues no other. It is delivered as it is, and later clips make up for it."""
        self.restore({})
        if not self._strength or len(frames) < 3:
            return
        samples = _sampled(frames[1:])  # the VAE decodes a first frame in a way of its own
        self._backdrop = _backdrop_of(samples)
        if self._backdrop is None:
            self._measure(samples[0], Tone(), samples)

    def correct(self, given: Any, frames: Sequence[Any], new_prompt: bool) -> list[Tone]:
        """A tone for each of `frames` but the first, which is the model's copy of the frame that it was `given`.

        They start by closing the seam. They end by undoing that copy's bias and, under the same prompt, the drift.
        """
        count = len(frames) - 1
        if not self._strength:
            return [Tone()] * count
        reference = thumbnail(255 * given)
        samples = _sampled(frames)
        bias = _tone(match(reference, samples[0])) or Tone()
        seam = _tone(match(reference, thumbnail(255 * frames[1]))) or bias
        if new_prompt:  # it may be meant to change the light
            self.restore({})
            drift = bias
        else:
            drift = self._drift(reference, bias, samples)

        ramp = np.arange(count) / max(count - 1, 8)
        tones = [seam.inverse().towards(drift.inverse(), share) for share in ramp]
        return [Tone().towards(tone, self._strength) for tone in tones]

    def _drift(self, reference: Any, bias: Tone, samples: Samples) -> Tone:
        """What is to be undone at the clip's end."""
        backdrop = _backdrop_of(samples)
        if backdrop and self._backdrop:
            change = self._backdrop.change_to(backdrop)
            shift = np.abs(backdrop.colour - self._backdrop.colour).max()
            if shift < _MAX_DRIFT and np.abs(change.gain - 1).max() < _MAX_GAIN:
                return change
        self._backdrop = backdrop
        if backdrop:
            self._history = self._history[:0]
            return bias
        self._measure(reference, bias, samples)
        return self._settle(cell_colours(samples[max(samples)])).then(bias)

    def _measure(self, reference: Any, bias: Tone, samples: Samples) -> None:
        """Note how the clip changed, apart from the `bias` between `reference` and its first frame."""
        tone = _tracked(samples)
        key_frame = reference if self._key_frame is None else self._key_frame
        at_start = match_in_place(key_frame, reference)
        at_end = match_in_place(key_frame, samples[max(samples)])
        self._key_frame = None
        if tone and at_start and at_end:
            direct = at_start.inverse().then(at_end).then(bias.inverse())
            if same_view(direct, tone, cell_colours(reference).mean(0)):
                tone = direct
                self._key_frame = key_frame

        change = np.zeros(1, _CHANGE)
        change["frames"] = max(samples)
        change["measured"] = np.stack([tone.gain - 1, tone.offset]) if tone else np.nan
        self._history = np.concatenate([self._history, change])[-_HISTORY:]

    def _settle(self, colours: Any) -> Tone:
        """The drift that is still to be undone. Each new clip can revise what the earlier ones are taken for."""
        mean = colours.mean(0)
        spread = colours.std(0) + 1

        # Changes are compared by what they would do to the mean and spread of these colours.
        gains, offsets = self._history["measured"].swapaxes(0, 1)
        effects = np.stack([gains * mean + offsets, gains * spread], 1)
        shifts, stretches = _drifts(effects, self._history["frames"]).swapaxes(0, 1)
        gains = stretches / spread
        believed = np.stack([gains, shifts - gains * mean], 1)

        gain, offset = (believed - self._history["undone"]).sum(0)
        self._history["undone"] = believed
        limited = gain.clip(-_MAX_GAIN, _MAX_GAIN)
        return Tone(1 + limited, offset + (gain - limited) * mean)


def _drifts(effects: Any, frames: Any) -> Any:
    """How much of each clip's change, [clips, 2, 3], is the model's."""
    lengths = (frames / frames.max())[:, None, None]
    telling = np.isfinite(effects).all((1, 2)) & (frames > frames.max() / 2)
    steady = _steady((effects / lengths)[telling]) * lengths

    # Small departures would add up over minutes. They are undone too, but slowly, as some are the scene's.
    departures = np.nan_to_num(effects - steady)
    smallness = (2 - np.abs(departures).max((1, 2), keepdims=True) / _WANDER).clip(0, 1)
    ages = np.arange(len(effects), 0, -1)[:, None, None] / _HISTORY
    return steady + departures * smallness * ages


def _steady(changes: Any) -> Any:
    """The clips' median change, as far as they agree on it."""
    if len(changes) < 2:
        return np.zeros((2, 3))
    margin = min(0.5, 1 / np.sqrt(len(changes)))  # of the median's 95% confidence interval, in quantiles
    low, median, high = np.quantile(changes, [0.5 - margin, 0.5, 0.5 + margin], 0)
    certain = (np.abs(np.clip(0, low, high)) - _UNSURE).clip(0)
    steady = median.clip(-2 * certain, 2 * certain)
    if np.abs(steady).max() > min(_MAX_DRIFT, _EVIDENCE * len(changes)):
        return np.zeros((2, 3))
    return steady


def _sampled(frames: Sequence[Any]) -> Samples:
    last = len(frames) - 1
    return {number: thumbnail(255 * frames[number]) for number in [*range(0, last, _STEP), last]}


def _backdrop_of(samples: Samples) -> Backdrop | None:
    return find_backdrop([cell_colours(sample) for sample in samples.values()])


def _tracked(samples: Samples) -> Tone | None:
    """From the first to the last. Stretches that cannot be tracked, such as a cut, are taken to be like the rest."""
    tone = Tone()
    tracked = 0
    for start, end in itertools.pairwise(samples):
        found = match(samples[start], samples[end])
        if found:
            tone = tone.then(found.tone)
            tracked += end - start
    if tracked <= max(samples) / 2:
        return None
    return Tone().towards(tone, max(samples) / tracked)


def _tone(found: Match | None) -> Tone | None:
    return found.tone if found else None
