"""The denoising loop."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mutoscope.attention.seam import Attention
from mutoscope.errors import RenderError
from mutoscope.pipeline.conditioning import Condition
from mutoscope.pipeline.parts import Parts
from mutoscope.pipeline.sampling import Sampler
from mutoscope.pipeline.step_cache import StepCache
from mutoscope.pipeline.transformer import Context
from mutoscope.request import ResolvedRequest


class GuidedModel:
    """The experts under classifier-free guidance (Ho and Salimans, 2022), for one clip."""

    def __init__(
        self, parts: Parts, request: ResolvedRequest, prompt: str, condition: Condition, attention: Attention
    ) -> None:
        self._parts, self._request, self._condition, self._attention = parts, request, condition, attention
        self._scales = [request.guidance_scale, request.guidance_scale_2 or 0.0]
        prompts = [prompt, request.negative_prompt] if max(self._scales) > 1 else [prompt]
        self._texts = [parts.text.embed(text) for text in prompts]
        self._expert = -1
        self.skipped = 0

    def __call__(self, latents: Tensor, timestep: Tensor, step: int) -> Tensor:
        parts, boundary = self._parts, self._parts.spec.boundary
        self._switch(int(boundary is not None and timestep < 1000 * boundary))
        model, cache = parts.residency.use(parts.experts[self._expert]), self._cache
        x, timesteps = self._condition.inputs(latents, timestep)
        self.skipped += bool(cache and cache.decide(step))
        wanted, *unwanted = (
            model(
                x.to(parts.dtype),
                timesteps,
                context,
                self._attention,
                step,
                (self._expert, n),
                cache and cache.residuals[n],
            )
            for n, context in enumerate(self._contexts)
        )
        if cache:
            cache.observe(step)
        return unwanted[0] + self._scales[self._expert] * (wanted - unwanted[0]) if unwanted else wanted

    def _switch(self, expert: int) -> None:
        if expert != self._expert:
            self._expert = expert
            texts = self._texts if self._scales[expert] > 1 else self._texts[:1]
            self._contexts = [Context(text, self._condition.features) for text in texts]
            self._cache = StepCache(self._request.num_inference_steps, len(texts)) if self._request.step_cache else None


def denoise(
    velocity: Callable[[Tensor, Tensor, int], Tensor], sampler: Sampler, latents: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """After each step, the latents, and the clean ones that the model predicts."""
    for step, timestep in enumerate(sampler.timesteps):
        flow = velocity(latents, timestep, step)
        latents, predicted = sampler.step(flow, step, latents), latents - float(timestep) / 1000 * flow
        require_finite(latents, f"denoising step {step + 1} of {len(sampler.timesteps)}")
        yield latents, predicted


def require_finite(values: Tensor, where: str) -> None:
    if not torch.isfinite(values).all():
        raise RenderError(
            f"NaN or infinity at {where}. The weights may be damaged, or the precision too low (try --dtype float32)",
            "not_finite",
        )
