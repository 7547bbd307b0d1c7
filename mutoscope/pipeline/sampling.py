"""Noise schedules and solvers. They know nothing of the network."""

from typing import Any, Protocol

import diffusers
import torch
from torch import Tensor

from mutoscope.errors import ModelError


class Sampler(Protocol):
    timesteps: Tensor

    def step(self, velocity: Tensor, index: int, latents: Tensor) -> Tensor: ...


class Solver:
    """The checkpoint's own diffusers scheduler."""

    def __init__(self, config: dict[str, Any], steps: int, shift: float) -> None:
        cls = getattr(diffusers, str(config.get("_class_name")), None)
        if cls is None:
            raise ModelError(f"diffusers has no scheduler named {config.get('_class_name')}")
        self._scheduler = cls.from_config(config | {"flow_shift" if "flow_shift" in config else "shift": shift})
        self._scheduler.set_timesteps(steps)
        self._scheduler.set_begin_index(0)
        self.timesteps: Tensor = self._scheduler.timesteps

    def step(self, velocity: Tensor, index: int, latents: Tensor) -> Tensor:
        return self._scheduler.step(velocity, self.timesteps[index], latents, return_dict=False)[0]


def draw_noise(shape: tuple[int, ...], generator: torch.Generator, device: torch.device) -> Tensor:
    """Drawn on the CPU, as diffusers draws it, so that a seed means the same on every device."""
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(device)
