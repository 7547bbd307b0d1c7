"""A checkpoint's strides, defaults and abilities."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from mutoscope.request import SamplerName


class Dims(NamedTuple):
    """The transformer's size."""

    heads: int
    layers: int
    ffn: int
    channels: int  # of its input
    head_size: int = 128
    text: int = 4096


class HubFile(NamedTuple):
    source: str  # a hub id or a folder
    path: str


@dataclass(frozen=True)
class ModelSpec:
    name: str
    source: str  # a hub id or a folder
    dims: Dims
    size: tuple[int, int] = (832, 480)
    frames: int = 81  # one clip
    fps: int = 16
    steps: int = 50
    shift: float = 5.0
    guidance: float = 5.0
    guidance_2: float | None = None
    negative_prompt: str = ""
    density: float = 0.125
    sampler: SamplerName = "checkpoint"
    levels: tuple[float, ...] = ()  # the noise levels that a distilled checkpoint was trained on
    loras: tuple[HubFile, ...] = ()  # always applied, one to each expert
    stride: tuple[int, int] = (4, 8)  # the VAE's, in time and in space
    boundary: float | None = None  # the noise level below which a second expert takes over
    # How a first frame is given: as a clean first latent, or in extra channels, where it is then required.
    image: Literal["none", "latent", "channels"] = "none"
    last_image: Literal["none", "optional", "required"] = "none"
    clip_vision: bool = False

    @property
    def grid(self) -> int:
        """Pixels to a token's side."""
        return 2 * self.stride[1]

    @property
    def experts(self) -> int:
        return 1 if self.boundary is None else 2

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int]:
        """The smallest latent (frames, height, width) that covers a video."""
        latent_frames = 1 + math.ceil((frames - 1) / self.stride[0])
        return latent_frames, 2 * math.ceil(height / self.grid), 2 * math.ceil(width / self.grid)

    def tokens(self, frames: int, height: int, width: int) -> int:
        """In one clip of a video."""
        return math.prod(self.latent_shape(min(frames, self.frames), height, width)) // 4

    def summary(self) -> dict[str, Any]:
        """Abilities and defaults, under the request's names."""
        abilities = {
            "text": self.image != "channels",
            "image": self.image != "none" and self.last_image != "required",
            "first and last": self.last_image != "none",
        }
        defaults = {
            "size": "{}x{}".format(*self.size),
            "num_frames": self.frames,
            "fps": self.fps,
            "num_inference_steps": self.steps,
            "guidance_scale": self.guidance,
            "guidance_scale_2": self.guidance_2,
            "flow_shift": self.shift,
        }
        return {"tasks": [task for task, able in abilities.items() if able], "defaults": defaults}
