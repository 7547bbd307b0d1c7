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
    first_level: float  # of noise, from 0 to 1

    def step(self, velocity: Tensor, index: int, latents: Tensor) -> Tensor: ...


class Solver:
    """The checkpoint's own diffusers scheduler."""

    def __init__(self, config: dict[str, Any], steps: int, shift: float, skipped: int = 0) -> None:
        cls = getattr(diffusers, str(config.get("_class_name")), None)
        if cls is None:
            raise ModelError(f"diffusers has no scheduler named {config.get('_class_name')}")
        shift_key = "flow_shift" if "flow_shift" in config else "shift"
        self._scheduler = cls.from_config(config | {shift_key: shift})
        self._scheduler.set_timesteps(steps)
        self._scheduler.set_begin_index(skipped)
        self.timesteps: Tensor = self._scheduler.timesteps[skipped:]
        self.first_level = float(self._scheduler.sigmas[skipped])

    def step(self, velocity: Tensor, index: int, latents: Tensor) -> Tensor:
        return self._scheduler.step(velocity, self.timesteps[index], latents, return_dict=False)[0]


def draw_noise(shape: tuple[int, ...], generator: torch.Generator, device: torch.device) -> Tensor:
    """Drawn on the CPU, as diffusers draws it, so that a seed means the same on every device."""
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(device, non_blocking=True)


class Euler:
    """Straight steps through given noise levels."""

    def __init__(self, levels: Sequence[float]) -> None:
        self._levels = [*levels, 0.0]
        self.timesteps = 1000 * torch.tensor(levels)
        self.first_level = levels[0]

    def step(self, velocity: Tensor, index: int, latents: Tensor) -> Tensor:
        return latents + (self._levels[index + 1] - self._levels[index]) * velocity.float()


class Renoise(Euler):
    """The sampler of DMD (Yin et al., 2024): predict the clean latents, then add fresh noise for the next level."""

    def __init__(self, levels: Sequence[float], noise: Callable[[], Tensor]) -> None:
        super().__init__(levels)
        self._noise = noise

    def step(self, velocity: Tensor, index: int, latents: Tensor) -> Tensor:
        clean = latents - self._levels[index] * velocity.float()
        level = self._levels[index + 1]
        if level == 0:
            return clean
        return (1 - level) * clean + level * self._noise()


def shifted_levels(steps: int, shift: float) -> list[float]:
    even = [1 - index / steps for index in range(steps)]
    return [shift * level / (1 + (shift - 1) * level) for level in even]


def make_sampler(
    request: ResolvedRequest,
    trained_levels: Sequence[float],
    scheduler: dict[str, Any],
    noise: Callable[[], Tensor],
    strength: float = 1.0,
) -> Sampler:
    """It runs the last `strength` of the request's steps, as in diffusers."""
    wanted = request.num_inference_steps * strength
    sampler = _last_steps(request, trained_levels, scheduler, noise, max(1, int(wanted)))
    if wanted < 1:  # part of a step: a distilled checkpoint's last starts from over half noise, and would keep little
        return Euler([wanted * sampler.first_level])
    return sampler


def _last_steps(
    request: ResolvedRequest,
    trained_levels: Sequence[float],
    scheduler: dict[str, Any],
    noise: Callable[[], Tensor],
    count: int,
) -> Sampler:
    steps = request.num_inference_steps
    skipped = steps - count
    if request.sampler == "checkpoint":
        return Solver(scheduler, steps, request.flow_shift, skipped)
    levels = trained_levels
    if len(levels) != steps:
        levels = shifted_levels(steps, request.flow_shift)
    if request.sampler == "euler":
        return Euler(levels[skipped:])
    return Renoise(levels[skipped:], noise)
