"""Autoregressive video, a block of latent frames at a time, after Self-Forcing (Huang et al., 2025)."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from mutoscope.events import Pixels, Progress
from mutoscope.extend.rollout import Rollout
from mutoscope.extend.run import Run
from mutoscope.models.spec import Causal
from mutoscope.pipeline.conditioning import Canvas
from mutoscope.pipeline.denoise import require_finite
from mutoscope.pipeline.parts import Parts
from mutoscope.pipeline.sampling import draw_noise, make_sampler
from mutoscope.pipeline.vae import to_pixels
from mutoscope.request import ResolvedRequest


class Live:
    """A request on a causal checkpoint, decoded as it is made."""

    def __init__(self, parts: Parts, causal: Causal, request: ResolvedRequest, run: Run) -> None:
        self._parts, self._causal, self._request, self._run = parts, causal, request, run
        self._blocks = 0

    def render(self) -> Iterator[Progress | Pixels]:
        parts, request, spec = self._parts, self._request, self._parts.spec
        yield Progress("encoding", 0.0)
        canvas, decoding = Canvas.around(spec, request.height, request.width), parts.vae.new_cache()
        shape = (1, parts.vae.channels, self._causal.block, *spec.latent_shape(1, request.height, request.width)[1:])
        noise = functools.partial(draw_noise, shape, torch.Generator().manual_seed(request.seed), parts.device)
        prompt, done = request.prompt, 0
        rollout = Rollout(parts.experts[0], self._causal, parts.text.embed(prompt), parts.dense, parts.dtype)
        while done < request.num_frames:
            if (wanted := self._run.steer() or self._scheduled(done)) != prompt:
                rollout.switch(parts.text.embed(prompt := wanted))
            parts.residency.use(parts.experts[0])
            for latents in rollout.block(noise(), make_sampler(request, spec.levels, parts.scheduler, noise)):  # noqa: B007
                yield Progress("denoising", done / request.num_frames)
            self._blocks += 1
            if self._run.on_sketch:
                self._run.on_sketch(functools.partial(parts.vae.sketch, latents))
            yield Progress("decoding", done / request.num_frames)
            for frames in parts.vae.stream(latents, decoding):
                require_finite(frames, f"the decoding of frame {done + 1}")
                pixels = to_pixels(canvas.crop(frames[: request.num_frames - done]).clamp(0, 1))
                done += len(pixels)
                yield pixels
                if done == request.num_frames:
                    break
        yield Progress("decoding", 1.0)

    def _scheduled(self, frame: int) -> str:
        """Each of `prompts` takes over at the block nearest to where its clip would start in a chain."""
        prompts, spec = [self._request.prompt, *self._request.prompts], self._parts.spec
        middle = frame + self._causal.block * spec.stride[0] // 2
        return prompts[min(len(prompts) - 1, (middle - 1) // (spec.frames - 1))]

    def report(self) -> dict[str, Any]:
        return {"attention": "causal", "fidelity": None, "cached_steps": 0, "drift": None, "blocks": self._blocks}
