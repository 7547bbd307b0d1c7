"""A checkpoint's strides, defaults and abilities."""

import math
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class ModelSpec:
    name: str
    source: str  # a hub id or a folder
    size: tuple[int, int] = (832, 480)
    frames: int = 81  # one clip
    fps: int = 16
    steps: int = 50
    shift: float = 5.0
    guidance: float = 5.0
    guidance_2: float | None = None
    negative_prompt: str = ""
    stride: tuple[int, int] = (4, 8)  # the VAE's, in time and in space
    boundary: float | None = None  # the noise level below which a second expert takes over
    # How a first frame is given: as a clean first latent, or in extra channels, where it is then required.
    image: Literal["none", "latent", "channels"] = "none"
    # Heads, layers and input channels, by which a local copy of a known checkpoint is recognised.
    shape: tuple[int, int, int] | None = None

    @property
    def grid(self) -> int:
        """Pixels to a token's side."""
        return 2 * self.stride[1]

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int]:
        """The smallest latent (frames, height, width) that covers a video."""
        latent_frames = 1 + math.ceil((frames - 1) / self.stride[0])
        return latent_frames, 2 * math.ceil(height / self.grid), 2 * math.ceil(width / self.grid)

    def summary(self) -> dict[str, Any]:
        """Abilities and defaults, under the request's names."""
        tasks = {"none": ["text"], "latent": ["text", "image"], "channels": ["image"]}[self.image]
        defaults = {
            "size": "{}x{}".format(*self.size),
            "num_frames": self.frames,
            "fps": self.fps,
            "num_inference_steps": self.steps,
            "guidance_scale": self.guidance,
            "guidance_scale_2": self.guidance_2,
            "flow_shift": self.shift,
        }
        return {"tasks": tasks, "defaults": defaults}
