"""What `Engine.generate` yields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Sketching = Callable[[Callable[[], Pixels]], None]  # is offered, at each step, a way to draw a rough preview


@dataclass(frozen=True)
class Progress:
    stage: str  # "encoding", "denoising" or "decoding"
    fraction: float  # of the whole request, 0 to 1; never falls


@dataclass(frozen=True)
class Frames:
    frames: Pixels  # [frames, height, width, 3]
    start: int  # index of the first one in the video


@dataclass(frozen=True)
class Done:
    report: dict[str, Any]


Event = Progress | Frames | Done
