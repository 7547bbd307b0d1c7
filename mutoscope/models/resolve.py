"""Fill a request from a checkpoint's defaults, or refuse it."""

import math

from mutoscope.errors import RequestError
from mutoscope.media.images import read_image
from mutoscope.models.lookup import known_model
from mutoscope.models.spec import ModelSpec
from mutoscope.request import MAX_SIDE, ResolvedRequest, VideoRequest, draw_seed


def is_named(spec: ModelSpec, name: str) -> bool:
    """Compares names only: a client's text never reaches the file system."""
    return name == spec.name or (known_model(name) or name) in (spec, spec.origin)


def pick_served(models: list[ModelSpec], name: str | None) -> ModelSpec:
    if spec := next((spec for spec in models if name is None or is_named(spec, name)), None):
        return spec
    served = ", ".join(spec.name for spec in models)
    raise RequestError(f"{str(name)[:80]!r} is not served here; this server has {served}", "model")


def resolve(spec: ModelSpec, request: VideoRequest, continuing: bool = False) -> ResolvedRequest:
    """Resolving the result again changes nothing. With `continuing`, the first frame comes from an earlier video."""
    if request.model is not None and not is_named(spec, request.model):
        raise RequestError(f"must be {spec.name!r}, the model that is loaded, not {request.model[:80]!r}", "model")
    _check_abilities(spec, request, continuing)
    width, height = _size(spec, request)
    fps = request.fps or spec.fps
    frames = _frames(spec, request, fps, continuing)
    guidance = spec.guidance if request.guidance_scale is None else request.guidance_scale
    guidance_2 = spec.guidance_2 if request.guidance_scale is None and spec.guidance_2 else guidance
    defaults = {
        "negative_prompt": spec.negative_prompt,
        "seed": draw_seed(),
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


def _check_abilities(spec: ModelSpec, request: VideoRequest, continuing: bool) -> None:
    first, last, one_expert = request.input_reference is not None, request.last_image is not None, spec.experts == 1
    causal = spec.causal is not None
    for wrong, field, reason in (
        (continuing and first, "input_reference", "continues from the video's last frame, and takes no other image"),
        (
            continuing and spec.image == "none",
            "model",
            "takes no first frame, so it cannot extend a video; wan2.2-5b can",
        ),
        (causal and (request.guidance_scale or 0) > 1, "guidance_scale", "is distilled, and runs without guidance"),
        (causal and request.attention == "sparse", "attention", "attends densely to a short window; use auto or dense"),
        (causal and request.step_cache, "step_cache", "has too few steps to skip any"),
        (first and spec.image == "none", "input_reference", "takes no image; wan2.2-5b and wan2.2-i2v-a14b do"),
        (last and spec.last_image == "none", "last_image", "takes no last image; wan2.1-flf2v does"),
        (
            not (first or continuing) and spec.image == "channels",
            "input_reference",
            "needs an image to start from; wan2.2-5b does not",
        ),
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
    return size_for_aspect(spec, images[0].width / images[0].height) if images else spec.size


def size_for_aspect(spec: ModelSpec, aspect: float) -> tuple[int, int]:
    """On the model's grid, with about the area of its default size."""
    cells = spec.size[0] * spec.size[1] / spec.grid**2
    across, down = (max(1, round(math.sqrt(cells * ratio))) * spec.grid for ratio in (aspect, 1 / aspect))
    return min(across, MAX_SIDE), min(down, MAX_SIDE)


def _frames(spec: ModelSpec, request: VideoRequest, fps: float, continuing: bool) -> int:
    frames = request.num_frames or spec.frames - continuing + len(request.prompts) * (spec.frames - 1)
    if request.seconds is not None:
        frames = max(1, round(request.seconds * fps))
        if request.num_frames not in (None, frames):
            raise RequestError(f"{request.seconds:g} s is {frames} frames; give seconds or num_frames", "num_frames")
    if frames + continuing == 1 and request.last_image is not None:
        raise RequestError("a first and a last image need at least two frames", "num_frames")
    field = "num_frames" if request.num_frames else "seconds" if request.seconds else "prompts"
    if frames > spec.frames and not spec.endless:
        limit = f"at most {spec.frames} frames ({spec.frames / fps:.4g} s), not {frames}"
        raise RequestError(f"{spec.name} takes no first frame, so it renders {limit}; wan2.2-5b chains clips", field)
    if request.prompts and frames <= (
        last := spec.frames - continuing + (len(request.prompts) - 1) * (spec.frames - 1)
    ):
        needed = f"more than {last} frames ({last / fps:.4g} s)"
        raise RequestError(f"the last prompt would never be reached: each has a clip, so ask for {needed}", "prompts")
    return frames
