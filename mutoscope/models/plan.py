"""From a request to its clips, as plain data. A causal model's clips are its blocks."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from mutoscope.models.spec import ModelSpec
from mutoscope.request import Image, ResolvedRequest


class ClipPlan(NamedTuple):
    number: int  # from 0
    start: int  # where its new frames begin in the video
    frames: int  # how many are new
    prompt: str
    seed: int
    context: int = 0  # frames that it takes over from before, and renders again without delivering them
    first_image: Image | None = None
    last_image: Image | None = None


def plan_clips(spec: ModelSpec, request: ResolvedRequest, continuing: bool = False) -> Iterator[ClipPlan]:
    """With `continuing`, the first clip carries on from an earlier video."""
    if spec.causal:
        return _blocks(spec, spec.causal.block, request)
    return _chain(spec, request, continuing)


def clip_spans(spec: ModelSpec, frames: int, context: int, continuing: bool) -> Iterator[tuple[int, int, int]]:
    """For each clip of a chain: where its new frames start, their number, and how many frames it carries over."""
    start = 0
    carried = context if continuing else 0
    while start < frames:
        new = min(spec.frames - carried, frames - start)
        yield start, new, carried
        start += new
        carried = context


def clip_seed(seed: int, number: int) -> int:
    """Not seed + number, which would give neighbouring seeds the same noise one clip apart."""
    if number == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:7])


def _chain(spec: ModelSpec, request: ResolvedRequest, continuing: bool) -> Iterator[ClipPlan]:
    spans = clip_spans(spec, request.num_frames, 1, continuing)
    for number, (start, frames, context) in enumerate(spans):
        is_last = start + frames == request.num_frames
        yield ClipPlan(
            number,
            start,
            frames,
            _prompt(request, number),
            clip_seed(request.seed, number),
            context,
            first_image=request.input_reference if number == 0 else None,
            last_image=request.last_image if is_last else None,
        )


def _blocks(spec: ModelSpec, latent_frames: int, request: ResolvedRequest) -> Iterator[ClipPlan]:
    """Each of `prompts` takes over at the block nearest to where its clip would start in a chain."""
    length = latent_frames * spec.stride[0]
    number = 0
    start = 0
    end = length - spec.stride[0] + 1  # a video's first latent frame holds one frame
    while start < request.num_frames:
        middle = start + length // 2
        prompt = _prompt(request, (middle - 1) // (spec.frames - 1))
        yield ClipPlan(number, start, min(end, request.num_frames) - start, prompt, request.seed)
        number += 1
        start = end
        end += length


def _prompt(request: ResolvedRequest, number: int) -> str:
    """The last one carries on."""
    prompts = [request.prompt, *request.prompts]
    return prompts[min(number, len(prompts) - 1)]
