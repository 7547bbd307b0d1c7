"""The denoising loop."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mutoscope.attention._seam import Attention
from mutoscope.errors import RenderError
from mutoscope.pipeline.loading import Parts
from mutoscope.pipeline.sampling import Sampler
from mutoscope.pipeline.transformer import Context


class Guided:
    """One expert under classifier-free guidance (Ho and Salimans, 2022), for one clip."""

    def __init__(self, parts: Parts, expert: int, texts: list[Tensor], scale: float, attention: Attention) -> None:
        self._model, self._dtype = parts.experts[expert], parts.dtype
        self._expert, self._scale, self._attention = expert, scale, attention
        self._contexts = [Context(text) for text in (texts if scale > 1 else texts[:1])]

    def __call__(self, latents: Tensor, timesteps: Tensor, step: int) -> Tensor:
        wanted, *unwanted = (
            self._model(latents.to(self._dtype), timesteps, context, self._attention, step, (self._expert, branch))
            for branch, context in enumerate(self._contexts)
        )
        return unwanted[0] + self._scale * (wanted - unwanted[0]) if unwanted else wanted


def denoise(experts: list[Guided], boundary: float | None, sampler: Sampler, latents: Tensor) -> Iterator[Tensor]:
    """The latents after each step."""
    for step, timestep in enumerate(sampler.timesteps):
        expert = experts[0] if boundary is None or timestep >= 1000 * boundary else experts[1]
        velocity = expert(latents, timestep.to(latents.device).view(1, 1), step)
        latents = sampler.step(velocity, step, latents)
        require_finite(latents, f"denoising step {step + 1} of {len(sampler.timesteps)}")
        yield latents


def require_finite(values: Tensor, where: str) -> None:
    if not torch.isfinite(values).all():
        raise RenderError(
            f"NaN or infinity at {where}. The weights may be damaged, or the precision too low (try --dtype float32)",
            "not_finite",
        )
