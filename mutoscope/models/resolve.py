"""Fill a request from a checkpoint's defaults, or refuse it."""

import secrets

from mutoscope.errors import RequestError
from mutoscope.models.lookup import known_model
from mutoscope.models.spec import ModelSpec
from mutoscope.request import ResolvedRequest, VideoRequest

DEFAULT_DENSITY = 0.125


def is_named(spec: ModelSpec, name: str) -> bool:
    """Compares names only: a client's text never reaches the file system."""
    return name in (spec.name, spec.source) or known_model(name) == spec


def resolve(spec: ModelSpec, request: VideoRequest) -> ResolvedRequest:
    """Resolving the result again changes nothing."""
    if request.model is not None and not is_named(spec, request.model):
        raise RequestError(f"must be {spec.name!r}, the model that is loaded, not {request.model[:80]!r}", "model")
    if request.guidance_scale_2 is not None and spec.boundary is None:
        raise RequestError(f"{spec.name} has one expert; wan2.2-t2v-a14b has two", "guidance_scale_2")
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
        "density": DEFAULT_DENSITY,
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


def _size(spec: ModelSpec, request: VideoRequest) -> tuple[int, int]:
    if request.width and request.height:
        return request.width, request.height
    if request.size:
        width, height = request.size.split("x")
        return int(width), int(height)
    return spec.size


def _frames(spec: ModelSpec, request: VideoRequest, fps: float) -> int:
    frames = request.num_frames or spec.frames
    if request.seconds is not None:
        frames = max(1, round(request.seconds * fps))
        if request.num_frames not in (None, frames):
            raise RequestError(f"{request.seconds:g} s is {frames} frames; give seconds or num_frames", "num_frames")
    if frames > spec.frames:
        limit = f"{spec.name} renders at most {spec.frames} frames ({spec.frames / fps:.4g} s), not {frames}"
        raise RequestError(limit, "num_frames" if request.num_frames else "seconds")
    return frames
