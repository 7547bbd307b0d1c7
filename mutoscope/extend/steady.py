"""Which part of a chain's changes of colour is the model's. Values are in levels of 255.

A scene's light changes too. What marks drift out is that it repeats: a model adds much the same to every clip.
Each change is kept as `Tone.log` gives it, so that changes can be added up.
"""

from typing import Any

import numpy as np

CHANGE = np.dtype(
    [
        ("frames", int),
        ("colours", float, (2, 3)),  # the mean, less and plus the spread, of those that it was measured on
        ("measured", float, (2, 3)),  # NaN if the clip could not be tracked
        ("undone", float, (2, 3)),
    ]
)
HISTORY = 16  # clips
MAX_DRIFT = 12.0  # in one clip. More is a change of scene, however steady

_EVIDENCE = 2.5  # each clip vouches for this much of that, since two can agree by chance
_OUTVOTE = 4  # clips that it takes to set one aside
_UNSURE = 0.2  # a steady change below this, in one clip, may be the tracking's own
_SIGNIFICANT = (2.5, 5.0)  # standard errors: from no belief in a steady change to full belief
_WANDER = 1.0  # a clip this near to the steady change has only wandered. At twice this, its light has changed


def model_drift(history: Any) -> Any:
    """For each clip, [clips, 2, 3]. A new clip can revise what the earlier ones are taken for."""
    lengths = (history["frames"] / history["frames"].max())[:, None, None]
    telling = np.isfinite(history["measured"]).all((1, 2)) & (lengths[:, 0, 0] > 0.5)
    steady = lengths * _steady((history["measured"] / lengths)[telling], history["colours"][telling])

    # Small departures would add up over minutes. They are undone too, but slowly, as some are the scene's.
    departures = np.nan_to_num(history["measured"] - steady)
    smallness = (2 - _size(departures, history["colours"]) / _WANDER).clip(0, 1)
    ages = np.arange(len(history), 0, -1) / HISTORY
    return steady + departures * (smallness * ages)[:, None, None]


def _steady(changes: Any, colours: Any) -> Any:
    """The one change that the clips have in common, as far as they agree on it."""
    count = len(changes)
    if count < 2:
        return np.zeros((2, 3))
    weights = np.ones(count)
    for _ in range(4):  # Cauchy weights, so that one clip's change of light does not count
        common = _fit(changes, colours, weights)
        misses = _size(changes - common, colours)
        if count < _OUTVOTE:
            break
        weights = 1 / (1 + np.square(misses / (2 * np.median(misses) + _UNSURE)))

    size = np.average(_size(common[None], colours), weights=weights)
    if size > min(MAX_DRIFT, _EVIDENCE * count):
        return np.zeros((2, 3))
    standard_error = np.sqrt(np.average(np.square(misses), weights=weights) / (count - 1))
    significance = (size - _UNSURE) / (standard_error + _UNSURE / count)
    return common * np.interp(significance, _SIGNIFICANT, (0, 1))


def _fit(changes: Any, colours: Any, weights: Any) -> Any:
    """Least squares for each channel. A clip counts only at its own colours: a dark one says nothing of the sky."""
    x = colours.reshape(-1, 3)
    y = _effects(changes, colours).reshape(-1, 3)
    weights = np.repeat(weights, 2) / (2 * weights.sum())
    centred = x - weights @ x
    gain = (weights @ (centred * y)) / (weights @ np.square(centred) + 1)
    return np.stack([gain, weights @ y - gain * (weights @ x)])


def _effects(changes: Any, colours: Any) -> Any:
    return changes[:, :1] * colours + changes[:, 1:]


def _size(changes: Any, colours: Any) -> Any:
    """Of each change: the root mean square of what it does to its clip's colours."""
    return np.sqrt(np.square(_effects(changes, colours)).mean((1, 2)))
