"""How much GPU memory a render needs. The figures count tensors; they have not been compared with a GPU's."""

from typing import Literal, NamedTuple, get_args

from mutoscope.models.spec import Dims, ModelSpec

Offload = Literal["none", "model", "block"]
GIB = 2**30
_UMT5_XXL, _CLIP_HUGE = 5.681e9, 0.632e9  # parameters
_VAES = {8: (0.127e9, 20_000), 16: (0.705e9, 22_000)}  # by stride: parameters, and bytes of decoding for each pixel
_TILE = 256 * 256
_SLACK = 1.5 * GIB  # CUDA's context, workspaces and fragmentation


class Workload(NamedTuple):
    frames: int
    height: int
    width: int
    weight_bytes: int = 2
    fp8: bool = False


def block_parameters(dims: Dims, clip_vision: bool = False) -> int:
    width = dims.heads * dims.head_size
    return (8 + 2 * clip_vision) * width**2 + 2 * width * dims.ffn


def transformer_parameters(dims: Dims, clip_vision: bool = False) -> int:
    width = dims.heads * dims.head_size
    return dims.layers * block_parameters(dims, clip_vision) + width * (8 * width + dims.text)


def denoising_bytes(spec: ModelSpec, work: Workload) -> float:
    """Activations, with sparse attention, which needs more than dense."""
    dims, tokens = spec.dims, spec.tokens(*work[:3])
    width = dims.heads * dims.head_size
    hidden = 12 * tokens * width * work.weight_bytes
    feed_forward = min(tokens, 16384) * (2 * dims.ffn * work.weight_bytes + 8 * width)
    plans = 8 * 4 * dims.heads * (tokens / 64) ** 2
    orders = 16 * dims.layers * dims.heads * tokens
    text_keys = 4 * dims.layers * (512 + 514 * spec.clip_vision) * width * work.weight_bytes
    return hidden + feed_forward + plans + orders + text_keys


def decoding_bytes(spec: ModelSpec, work: Workload, tiled: bool) -> float:
    pixels, each = work.height * work.width, _VAES.get(spec.stride[1], _VAES[8])[1]
    # Tiling holds the whole clip: the overlapping tiles, their rows and the result.
    return min(pixels, _TILE) * each + 5 * 12 * pixels * min(work.frames, spec.frames) if tiled else pixels * each


def peak_bytes(spec: ModelSpec, work: Workload, offload: Offload, tiled: bool) -> float:
    dims, real = spec.dims, spec.dims.text == 4096
    text, clip = real * _UMT5_XXL * work.weight_bytes, real * spec.clip_vision * _CLIP_HUGE * 4
    vae = real * _VAES.get(spec.stride[1], _VAES[8])[0] * 4
    block = block_parameters(dims, spec.clip_vision)
    blocks = dims.layers * block * (1 if work.fp8 else work.weight_bytes)
    rest = (transformer_parameters(dims, spec.clip_vision) - dims.layers * block) * 4
    denoising, decoding = denoising_bytes(spec, work), decoding_bytes(spec, work, tiled)
    if spec.causal:  # its caches last the whole render, and so do its transformer and VAE unless blocks are offloaded
        cached = spec.causal.window * spec.tokens(1, work.height, work.width) * dims.heads * dims.head_size
        held = _SLACK + vae + rest + 2 * dims.layers * cached * work.weight_bytes
        decoding = decoding_bytes(spec, work, tiled=False)
        moving = text + decoding if offload == "none" else max(text + decoding / 2, decoding)
        return held + moving + (block * work.weight_bytes if offload == "block" else blocks)
    if offload == "none":
        return _SLACK + text + clip + vae + spec.experts * (blocks + rest) + max(denoising, decoding)
    transformer = rest + (blocks if offload == "model" else block * work.weight_bytes)
    return _SLACK + max(text, clip, transformer + denoising, vae + decoding)


def choose_offload(spec: ModelSpec, work: Workload, available: float) -> Offload:
    """The least offloading that fits. Decoding falls back to tiles only if offloading cannot make room for it."""
    modes: tuple[Offload, ...] = get_args(Offload)
    tiled = needs_tiles(spec, work, "block", available)
    return next((mode for mode in modes if peak_bytes(spec, work, mode, tiled) <= available), "block")


def needs_tiles(spec: ModelSpec, work: Workload, offload: Offload, available: float) -> bool:
    whole, tiled = (peak_bytes(spec, work, offload, tiles) for tiles in (False, True))
    return whole > available and tiled < whole
