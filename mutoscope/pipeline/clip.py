"""One clip, from prompt to float frames."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mutoscope.attention._seam import Attention
from mutoscope.events import Progress
from mutoscope.pipeline.denoise import Guided, denoise, require_finite
from mutoscope.pipeline.loading import Parts
from mutoscope.pipeline.sampling import Solver, draw_noise
from mutoscope.request import ResolvedRequest

_DENOISING = 0.9  # its share of a clip's progress


def render_clip(parts: Parts, request: ResolvedRequest, attention: Attention) -> Iterator[Progress | Tensor]:
    """Progress, then frames as [frames, height, width, 3] in 0..1, cut to the request's size and length."""
    yield Progress("encoding", 0.0)
    scales = [request.guidance_scale, request.guidance_scale_2 or 0.0][: len(parts.experts)]
    prompts = [request.prompt, request.negative_prompt] if max(scales) > 1 else [request.prompt]
    texts = [parts.text.embed(prompt) for prompt in prompts]
    shape = parts.spec.latent_shape(request.num_frames, request.height, request.width)
    latents = draw_noise((1, parts.vae.channels, *shape), torch.Generator().manual_seed(request.seed), parts.device)

    yield Progress("denoising", 0.0)
    sampler = Solver(parts.scheduler, request.num_inference_steps, request.flow_shift)
    experts = [Guided(parts, index, texts, scale, attention) for index, scale in enumerate(scales)]
    for step, latents in enumerate(denoise(experts, parts.spec.boundary, sampler, latents), 1):  # noqa: B007, B020
        yield Progress("denoising", _DENOISING * step / len(sampler.timesteps))
    del experts

    yield Progress("decoding", _DENOISING)
    done = 0
    top = (shape[1] * parts.spec.stride[1] - request.height) // 2
    left = (shape[2] * parts.spec.stride[1] - request.width) // 2
    for frames in parts.vae.decode(latents):
        require_finite(frames, f"the decoding of frame {done + 1}")
        frames = frames[: request.num_frames - done, top : top + request.height, left : left + request.width]
        done += len(frames)
        yield frames.clamp(0, 1)
        yield Progress("decoding", _DENOISING + (1 - _DENOISING) * done / request.num_frames)
