"""Fill a request from a checkpoint's defaults, or refuse it."""

import math
import secrets

from mutoscope.errors import RequestError
from mutoscope.media.images import read_image
from mutoscope.models.lookup import known_model
from mutoscope.models.spec import ModelSpec
from mutoscope.request import MAX_SIDE, ResolvedRequest, VideoRequest


def is_named(spec: ModelSpec, name: str) -> bool:
    """Compares names only: a client's text never reaches the file system."""
    return name in (spec.name, spec.source) or known_model(name) == spec


def resolve(spec: ModelSpec, request: VideoRequest) -> ResolvedRequest:
    """Resolving the result again changes nothing."""
    if request.model is not None and not is_named(spec, request.model):
        raise RequestError(f"must be {spec.name!r}, the model that is loaded, not {request.model[:80]!r}", "model")
    _check_abilities(spec, request)
    width, height = _size(spec, request)
    fps = request.fps or spec.fps
    frames = _frames(spec, request, fps)
    guidance = spec.guidance if request.guidance_scale is None else request.guidance_scale
    guidance_2 = spec.guidance_2 if request.guidance_scale is None and spec.guidance_2 else guidance
    defaults = {
        "negative_prompt": spec.negative_prompt,
        "seed": secrets.randbelow(2**31),
        "num_inference_steps": spec.steps,
        "guidance_scale": guidance,
        "guidance_scale_2": None if spec.boundary is None else guidance_2,
        "flow_shift": spec.shift,
        "density": spec.density,
        "sampler": spec.sampler,
    }
    derived = {
        "model": spec.name,
        "size": f"{width}x{height}",
        "width": width,
        "height": height,
        "fps": fps,
        "num_frames": frames,
        "seconds": frames / fps,
    }
    return ResolvedRequest.model_validate(defaults | request.model_dump(exclude_none=True) | derived)


def _check_abilities(spec: ModelSpec, request: VideoRequest) -> None:
    first, last, one_expert = request.input_reference is not None, request.last_image is not None, spec.experts == 1
    for wrong, field, reason in (
        (first and spec.image == "none", "input_reference", "takes no image; wan2.2-5b and wan2.2-i2v-a14b do"),
        (last and spec.last_image == "none", "last_image", "takes no last image; wan2.1-flf2v does"),
        (not first and spec.image == "channels", "input_reference", "needs an image to start from; wan2.2-5b does not"),
        (not last and spec.last_image == "required", "last_image", "needs a last image too; wan2.1-i2v-720p does not"),
        (
            one_expert and request.guidance_scale_2 is not None,
            "guidance_scale_2",
            "has one expert; wan2.2-t2v-a14b has two",
        ),
        (
            one_expert and any(lora.target == "low" for lora in request.lora),
            "lora",
            "has one expert; wan2.2-t2v-a14b has two",
        ),
    ):
        if wrong:
            raise RequestError(f"{spec.name} {reason}", field)


def _size(spec: ModelSpec, request: VideoRequest) -> tuple[int, int]:
    # Read even when the size is given, so that a bad image is refused now.
    images = [read_image(source, field) for field, source in request._images().items()]
    if request.width and request.height:
        return request.width, request.height
    if request.size:
        width, height = request.size.split("x")
        return int(width), int(height)
    if not images:
        return spec.size
    cells, aspect = spec.size[0] * spec.size[1] / spec.grid**2, images[0].width / images[0].height
    across, down = (max(1, round(math.sqrt(cells * ratio))) * spec.grid for ratio in (aspect, 1 / aspect))
    return min(across, MAX_SIDE), min(down, MAX_SIDE)


def _frames(spec: ModelSpec, request: VideoRequest, fps: float) -> int:
    frames = request.num_frames or spec.frames
    if request.seconds is not None:
        frames = max(1, round(request.seconds * fps))
        if request.num_frames not in (None, frames):
            raise RequestError(f"{request.seconds:g} s is {frames} frames; give seconds or num_frames", "num_frames")
    if frames == 1 and request.last_image is not None:
        raise RequestError("a first and a last image need at least two frames", "num_frames")
    if frames > spec.frames:
        limit = f"{spec.name} renders at most {spec.frames} frames ({spec.frames / fps:.4g} s), not {frames}"
        raise RequestError(limit, "num_frames" if request.num_frames else "seconds")
    return frames
