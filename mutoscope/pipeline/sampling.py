"""Noise schedules and solvers. They know nothing of the network."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import diffusers
import torch
from torch import Tensor

from mutoscope.errors import ModelError
from mutoscope.request import ResolvedRequest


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


class Euler:
    """Straight steps through given noise levels."""

    def __init__(self, levels: Sequence[float]) -> None:
        self._levels = [*levels, 0.0]
        self.timesteps = 1000 * torch.tensor(levels)

    def step(self, velocity: Tensor, index: int, latents: Tensor) -> Tensor:
        return latents + (self._levels[index + 1] - self._levels[index]) * velocity.float()


class Renoise(Euler):
    """The sampler of DMD (Yin et al., 2024): predict the clean latents, then add fresh noise for the next level."""

    def __init__(self, levels: Sequence[float], noise: Callable[[], Tensor]) -> None:
        super().__init__(levels)
        self._noise = noise

    def step(self, velocity: Tensor, index: int, latents: Tensor) -> Tensor:
        clean, level = latents - self._levels[index] * velocity.float(), self._levels[index + 1]
        return (1 - level) * clean + level * self._noise() if level else clean


def shifted_levels(steps: int, shift: float) -> list[float]:
    return [shift * s / (1 + (shift - 1) * s) for s in (1 - index / steps for index in range(steps))]


def make_sampler(
    request: ResolvedRequest, trained_levels: Sequence[float], scheduler: dict[str, Any], noise: Callable[[], Tensor]
) -> Sampler:
    steps = request.num_inference_steps
    if request.sampler == "checkpoint":
        return Solver(scheduler, steps, request.flow_shift)
    levels = trained_levels if len(trained_levels) == steps else shifted_levels(steps, request.flow_shift)
    return Euler(levels) if request.sampler == "euler" else Renoise(levels, noise)
