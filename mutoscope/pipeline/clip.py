"""One clip, from prompt to float frames."""

import functools
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from mutoscope.events import Preview, Progress
from mutoscope.pipeline.attention_mode import AttentionMode
from mutoscope.pipeline.conditioning import Clip, condition
from mutoscope.pipeline.denoise import GuidedModel, denoise, require_finite
from mutoscope.pipeline.parts import Parts
from mutoscope.pipeline.preview import Previews
from mutoscope.pipeline.sampling import draw_noise, make_sampler
from mutoscope.report import Report
from mutoscope.request import ResolvedRequest

_DENOISING = 0.9  # its share of a clip's progress


class ClipRenderer:
    """Renders the clips of one request."""

    def __init__(self, parts: Parts, request: ResolvedRequest, previews: Previews) -> None:
        self._parts = parts
        self._request = request
        self._previews = previews
        self._attention = AttentionMode(parts, request)
        self._cached_steps = 0

    def render(self, clip: Clip) -> Iterator[Progress | Preview | Tensor]:
        """Progress and previews, then the whole canvas's frames, [frames, height, width, 3] in 0..1."""
        parts = self._parts
        request = self._request

        yield Progress("encoding", 0.0)
        shape = (1, parts.vae.channels, *parts.spec.latent_shape(clip.frames, request.height, request.width))
        noise = functools.partial(draw_noise, shape, torch.Generator().manual_seed(clip.seed), parts.device)
        latents = noise()
        sampler = make_sampler(request, parts.spec.levels, parts.scheduler, noise, clip.strength)
        if clip.source is not None:
            latents = torch.lerp(parts.vae.encode(clip.source), latents, sampler.first_level)
        given = condition(parts, clip, latents)
        attention = self._attention.for_clip(sampler.timesteps)
        model = GuidedModel(parts, request, clip.prompt, given, attention, len(sampler.timesteps))

        yield Progress("denoising", 0.0)
        for number, step in enumerate(denoise(model, sampler, latents), 1):
            latents, predicted = step
            if self._previews.due():
                yield self._previews.draw(given.hold(predicted))
            yield Progress("denoising", _DENOISING * number / len(sampler.timesteps))
        self._cached_steps += model.skipped
        del model, sampler  # the decode needs their memory

        yield Progress("decoding", _DENOISING)
        done = 0
        for decoded in parts.vae.decode(given.hold(latents), parts.needs_tiles(request)):
            require_finite(decoded, f"the decoding of frame {done + 1}")
            frames = decoded[: clip.frames - done]
            if len(frames):
                done += len(frames)
                yield frames.clamp(0, 1)
                yield Progress("decoding", _DENOISING + (1 - _DENOISING) * done / clip.frames)

    def report(self) -> Report:
        return {
            **cast(Report, self._attention.report()),
            "cached_steps": self._cached_steps,
            "warnings": self._attention.warnings,
        }
