"""Autoregressive video, a block of latent frames at a time, after Self-Forcing (Huang et al., 2025)."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mutoscope.attention._seam import Attention
from mutoscope.events import Pixels, Progress
from mutoscope.extend.kv_cache import KvCache
from mutoscope.extend.run import Run
from mutoscope.models.spec import Causal
from mutoscope.pipeline.conditioning import Canvas
from mutoscope.pipeline.denoise import denoise, require_finite
from mutoscope.pipeline.parts import Parts
from mutoscope.pipeline.sampling import Sampler, draw_noise, make_sampler
from mutoscope.pipeline.transformer import Context, Transformer
from mutoscope.pipeline.vae import to_pixels
from mutoscope.request import ResolvedRequest


class Rollout:
    """The latents of one video. Its time and memory for a block do not depend on how many came before."""

    def __init__(self, model: Transformer, causal: Causal, text: Tensor, dense: Attention, dtype: torch.dtype) -> None:
        self._model, self._causal, self._dtype = model, causal, dtype
        self._cache, self._context = KvCache(causal, dense), Context(text)
        self._end = 0
        self._recent: Tensor | None = None  # the clean latents in the window, after the sink
        self._unseen = 0  # how many of those the cache has yet to see clean

    def switch(self, text: Tensor) -> None:
        """As LongLive does (Yang et al., 2025): the window is read again under the new prompt, and the sink stays."""
        self._remember()
        self._context = Context(text)
        if self._recent is not None:
            self._unseen = min(self._causal.window, self._end) - self._causal.sink

    def block(self, noise: Tensor, sampler: Sampler) -> Iterator[Tensor]:
        """The latents after each step. The last are clean."""
        self._remember()
        for latents, _ in denoise(lambda x, timestep, step: self._forward(x, timestep, self._end), sampler, noise):
            yield latents
        kept = latents if self._recent is None else torch.cat([self._recent, latents], 2)
        self._recent, self._unseen = kept[:, :, -self._causal.window :], latents.shape[2]
        self._end += latents.shape[2]

    def _remember(self) -> None:
        """The pass at timestep 0. It waits until it is needed, so that a block's frames need not wait for it."""
        if self._recent is not None and self._unseen > 0:
            self._forward(self._recent[:, :, -self._unseen :], torch.zeros(()), self._end - self._unseen)
        self._unseen = 0

    def _forward(self, latents: Tensor, timestep: Tensor, start: int) -> Tensor:
        self._cache.start = start
        timesteps = timestep.view(1, 1).to(latents.device)
        return self._model(latents.to(self._dtype), timesteps, self._context, self._cache, start=start)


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
