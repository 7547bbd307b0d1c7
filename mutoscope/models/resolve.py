"""Fill a request from a checkpoint's defaults, or refuse it."""

from mutoscope.errors import RequestError
from mutoscope.media.images import read_image
from mutoscope.media.source import DECODE_SECONDS
from mutoscope.models.abilities import check_abilities
from mutoscope.models.lengths import resolve_frames, resolve_shots
from mutoscope.models.lookup import known_model
from mutoscope.models.plan import carries_several, context_frames
from mutoscope.models.spec import ModelSpec
from mutoscope.models.video_in import check_lengths, leading, open_videos, size_for_aspect, with_defaults_from
from mutoscope.request import ResolvedRequest, VideoRequest, draw_seed
from mutoscope.values import MAX_FPS, Image

DEFAULT_STRENGTH = 0.8  # diffusers'


def is_named(spec: ModelSpec, name: str) -> bool:
    """Compares names only: a client's text never reaches the file system."""
    return name == spec.name or (known_model(name) or name) in (spec, spec.origin)


def pick_served(models: list[ModelSpec], name: str | None) -> ModelSpec:
    for spec in models:
        if name is None or is_named(spec, name):
            return spec
    served = ", ".join(spec.name for spec in models)
    raise RequestError(f"{str(name)[:80]!r} is not served here; this server has {served}", "model")


def resolve(
    spec: ModelSpec, request: VideoRequest, continuing: bool = False, decode_seconds: float = DECODE_SECONDS
) -> ResolvedRequest:
    """Resolving the result again changes nothing, and opens no file.

    With `continuing`, the first frame comes from an earlier video. `decode_seconds` limits each video's decoding.
    """
    if request.model is not None and not is_named(spec, request.model):
        raise RequestError(f"must be {spec.name!r}, the model that is loaded, not {request.model[:80]!r}", "model")
    check_abilities(spec, request, continuing)
    if isinstance(request, ResolvedRequest):
        return _filled(spec, request, continuing)

    # Every file is read, even when the size is given, so that a bad one is refused now.
    shapes = {field: _shape(image, field) for field, image in request._images().items()}
    with open_videos(request, decode_seconds) as sources:
        video = leading(sources)
    if request.mask is not None and "mask" not in sources:
        _shape(request.mask, "mask")
    frame_shapes = [shape for field, shape in shapes.items() if not field.startswith("reference_images")]
    if video:
        request = with_defaults_from(spec, request, video)
    elif frame_shapes and not request._size():
        request = request.model_copy(update={"size": "{}x{}".format(*size_for_aspect(spec, frame_shapes[0]))})
    resolved = _filled(spec, request, continuing)
    check_lengths(sources, resolved.num_frames, resolved.fps)
    return resolved


def _shape(image: Image, field: str) -> float:
    width, height = read_image(image, field).size
    return width / height


def _filled(spec: ModelSpec, request: VideoRequest, continuing: bool) -> ResolvedRequest:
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
    if spec.svi or carries_several(spec, request):
        defaults["context_frames"] = context_frames(spec, request)
    if request.input_video is not None:
        defaults["strength"] = DEFAULT_STRENGTH
    derived = {
        "model": spec.name,
        "size": f"{width}x{height}",
        "width": width,
        "height": height,
        "fps": fps,
        "num_frames": frames,
        "seconds": frames / fps,
        "shots": shots,
        "output_fps": output_rate(request, fps),
        "enable_frame_interpolation": None,
        "frame_interpolation_exp": None,
    }
    return ResolvedRequest.model_validate(defaults | request.model_dump(exclude_none=True) | derived)


def output_rate(request: VideoRequest, fps: float) -> float | None:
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
    size = request._size()
    if not size:
        return spec.size
    width, height = size.split("x")
    return int(width), int(height)
