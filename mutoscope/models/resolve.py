"""Fill a request from a checkpoint's defaults, or refuse it."""

import math

from mutoscope.errors import RequestError
from mutoscope.media.images import read_image
from mutoscope.models.abilities import check_abilities
from mutoscope.models.lengths import resolve_frames, resolve_shots
from mutoscope.models.lookup import known_model
from mutoscope.models.plan import context_frames
from mutoscope.models.spec import ModelSpec
from mutoscope.request import ResolvedRequest, VideoRequest, draw_seed
from mutoscope.values import MAX_FPS, MAX_SIDE


def is_named(spec: ModelSpec, name: str) -> bool:
    """Compares names only: a client's text never reaches the file system."""
    return name == spec.name or (known_model(name) or name) in (spec, spec.origin)


def pick_served(models: list[ModelSpec], name: str | None) -> ModelSpec:
    for spec in models:
        if name is None or is_named(spec, name):
            return spec
    served = ", ".join(spec.name for spec in models)
    raise RequestError(f"{str(name)[:80]!r} is not served here; this server has {served}", "model")


def resolve(spec: ModelSpec, request: VideoRequest, continuing: bool = False) -> ResolvedRequest:
    """Resolving the result again changes nothing. With `continuing`, the first frame comes from an earlier video."""
    if request.model is not None and not is_named(spec, request.model):
        raise RequestError(f"must be {spec.name!r}, the model that is loaded, not {request.model[:80]!r}", "model")
    check_abilities(spec, request, continuing)
    width, height = _size(spec, request)
    fps = request.fps or spec.fps
    shots = resolve_shots(spec, request, fps, continuing)
    frames = resolve_frames(spec, request, shots, fps, continuing)
    guidance = spec.guidance if request.guidance_scale is None else request.guidance_scale
    defaults = {
        "negative_prompt": spec.negative_prompt,
        "seed": draw_seed(),
        "num_inference_steps": spec.steps,
        "guidance_scale": guidance,
        "flow_shift": spec.shift,
        "density": spec.density,
        "sampler": spec.sampler,
    }
    if spec.experts == 2:
        own_default = request.guidance_scale is None and spec.guidance_2
        defaults["guidance_scale_2"] = spec.guidance_2 if own_default else guidance
    if spec.svi:
        defaults["context_frames"] = context_frames(spec, request)
    derived = {
        "model": spec.name,
        "size": f"{width}x{height}",
        "width": width,
        "height": height,
        "fps": fps,
        "num_frames": frames,
        "seconds": frames / fps,
        "shots": shots,
        "output_fps": _output_fps(request, fps),
        "enable_frame_interpolation": None,
        "frame_interpolation_exp": None,
    }
    return ResolvedRequest.model_validate(defaults | request.model_dump(exclude_none=True) | derived)


def _output_fps(request: VideoRequest, fps: float) -> float | None:
    """Also from SGLang's two fields, which count doublings."""
    enabled = request.enable_frame_interpolation
    if enabled is False or not (enabled or request.frame_interpolation_exp):
        return request.output_fps
    rate = fps * 2 ** (request.frame_interpolation_exp or 1)
    if request.output_fps not in (None, rate):
        raise RequestError(f"frame interpolation asks for {rate:g} fps; give one or the other", "output_fps")
    if rate > MAX_FPS:
        raise RequestError(f"comes to {rate:g} fps, and the most is {MAX_FPS}", "frame_interpolation_exp")
    return rate


def _size(spec: ModelSpec, request: VideoRequest) -> tuple[int, int]:
    # Read even when the size is given, so that a bad image is refused now.
    sizes = [read_image(source, field).size for field, source in request._images().items()]
    size = request._size()
    if size:
        width, height = size.split("x")
        return int(width), int(height)
    if sizes:
        return size_for_aspect(spec, sizes[0][0] / sizes[0][1])
    return spec.size


def size_for_aspect(spec: ModelSpec, aspect: float) -> tuple[int, int]:
    """On the model's grid, with about the area of its default size."""
    cells = spec.size[0] * spec.size[1] / spec.grid**2
    across = max(1, round(math.sqrt(cells * aspect)))
    down = max(1, round(math.sqrt(cells * (1 / aspect))))
    return min(across * spec.grid, MAX_SIDE), min(down * spec.grid, MAX_SIDE)
