"""How alike two videos are."""

import math

import numpy as np
from numpy.typing import NDArray

from mutoscope.events import Pixels

_WINDOW = 7


def psnr(a: Pixels, b: Pixels) -> float:
    """In dB, over all frames; infinite for equal videos."""
    error = np.mean([np.square(x.astype(np.float32) - y).mean() for x, y in zip(a, b, strict=True)])
    return 10 * math.log10(255**2 / error) if error else math.inf


def ssim(a: Pixels, b: Pixels) -> float:
    """Wang et al., 2004, with a uniform 7x7 window, averaged over channels and frames."""
    return float(np.mean([_frame_ssim(x / 255, y / 255) for x, y in zip(a, b, strict=True)]))


def _frame_ssim(x: NDArray[np.float64], y: NDArray[np.float64]) -> float:
    mx, my, xx, yy, xy = map(_window_means, (x, y, x * x, y * y, x * y))
    means = (2 * mx * my + 0.01**2) / (mx**2 + my**2 + 0.01**2)
    spreads = (2 * (xy - mx * my) + 0.03**2) / (xx - mx**2 + yy - my**2 + 0.03**2)
    return float((means * spreads).mean())


def _window_means(image: NDArray[np.float64]) -> NDArray[np.float64]:
    n = min(_WINDOW, *image.shape[:2])
    sums = np.pad(image, ((1, 0), (1, 0), (0, 0))).cumsum(0).cumsum(1)
    return (sums[n:, n:] - sums[:-n, n:] - sums[n:, :-n] + sums[:-n, :-n]) / n**2
