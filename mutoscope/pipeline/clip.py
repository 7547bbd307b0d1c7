"""One clip, from prompt to float frames."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mutoscope.events import Progress, Sketching
from mutoscope.media.images import read_image
from mutoscope.pipeline.attention_mode import AttentionMode
from mutoscope.pipeline.conditioning import Canvas, Still, condition
from mutoscope.pipeline.denoise import GuidedModel, denoise, require_finite
from mutoscope.pipeline.parts import Parts
from mutoscope.pipeline.sampling import draw_noise, make_sampler
from mutoscope.request import ResolvedRequest

_DENOISING = 0.9  # its share of a clip's progress


class Clip(NamedTuple):
    prompt: str
    seed: int
    frames: int
    first: Still | None = None
    last: Still | None = None


class Renderer:
    """Renders the clips of one request."""

    def __init__(self, parts: Parts, request: ResolvedRequest, on_sketch: Sketching | None = None) -> None:
        self.parts, self.request, self._on_sketch = parts, request, on_sketch
        self.canvas = Canvas.around(parts.spec, request.height, request.width)
        self._attention_mode = AttentionMode(parts, request)
        self._skipped = 0

    def still(self, field: str) -> Still | None:
        source = self.request._images().get(field)
        return None if source is None else Still.fitted(read_image(source, field), self.canvas)

    def render(self, clip: Clip) -> Iterator[Progress | Tensor]:
        """Progress, then the whole canvas's frames, [frames, height, width, 3] in 0..1."""
        parts, request = self.parts, self.request
        yield Progress("encoding", 0.0)
        shape = (1, parts.vae.channels, *parts.spec.latent_shape(clip.frames, request.height, request.width))
        noise = functools.partial(draw_noise, shape, torch.Generator().manual_seed(clip.seed), parts.device)
        latents = start = noise()
        given = condition(parts, start, clip.frames, clip.first, clip.last)
        velocity = GuidedModel(parts, request, clip.prompt, given, self._attention_mode.for_clip())

        yield Progress("denoising", 0.0)
        sampler = make_sampler(request, parts.spec.levels, parts.scheduler, noise)
        for step, (latents, predicted) in enumerate(denoise(velocity, sampler, start), 1):  # noqa: B007
            if self._on_sketch:
                self._on_sketch(functools.partial(parts.vae.sketch, given.hold(predicted)))
            yield Progress("denoising", _DENOISING * step / len(sampler.timesteps))
        self._skipped += velocity.skipped
        del velocity, sampler

        yield Progress("decoding", _DENOISING)
        done = 0
        for frames in parts.vae.decode(given.hold(latents), parts.needs_tiles(request)):
            require_finite(frames, f"the decoding of frame {done + 1}")
            if len(frames := frames[: clip.frames - done]):
                done += len(frames)
                yield frames.clamp(0, 1)
                yield Progress("decoding", _DENOISING + (1 - _DENOISING) * done / clip.frames)

    def report(self) -> dict[str, Any]:
        return {**self._attention_mode.report(), "cached_steps": self._skipped}
