"""Whole renders and streams beside diffusers' pipeline, by counting both on the meta device.

Both sides leave out the text encoder, the solver and writing the file, and keep every weight on the GPU.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.cost.attention import sparse_seconds
from benchmarks.cost.counter import Count, counting, meta
from benchmarks.cost.rates import H100, Gpu
from benchmarks.cost.rates import MODELS as SHAPES
from benchmarks.layouts import stock_transformer, stock_vae, tiny_decoder_weights
from mutoscope.attention._reuse import Schedule
from mutoscope.attention.seam import Site, dense_attention
from mutoscope.extend.rollout import Rollout
from mutoscope.models.spec import ModelSpec
from mutoscope.models.table import MODELS
from mutoscope.pipeline.elementwise import EAGER
from mutoscope.pipeline.fused.launch import Fused
from mutoscope.pipeline.residency import Residency
from mutoscope.pipeline.rope import rope_table
from mutoscope.pipeline.sampling import Renoise, shifted_levels
from mutoscope.pipeline.tiny_decoder import TinyDecoder
from mutoscope.pipeline.transformer import TEXT_LENGTH, Context, Transformer
from mutoscope.pipeline.vae import Vae, prepare_decoder

META = torch.device("meta")
SPECS = {"1.3b": MODELS["wan2.1-1.3b"], "5b": MODELS["wan2.2-5b"], "14b": MODELS["wan2.1-14b"]}
DECODERS = ("diffusers", "fused", "fused, bf16", "tiny")
_BRANCHES = 2


class Forward(NamedTuple):
    block: Count
    outside: float  # seconds, for the embeddings and the head

    def seconds(self, layers: int) -> float:
        return self.outside + layers * _seconds(self.block)


def _seconds(count: Count) -> float:
    return count.total().cautious


def _second_call(work: Callable[[], object], gpu: Gpu) -> Count:
    """The first fills the prompt's caches, which a render does once."""
    for _ in range(2):
        with counting(gpu) as count:
            work()
    return count


def _latent_shape(spec: ModelSpec) -> tuple[int, int, int]:
    width, height = spec.size
    return spec.latent_shape(spec.frames, height, width)


def _fused_transformer(spec: ModelSpec, layers: int) -> Transformer:
    model = Transformer.adopt(stock_transformer(spec, layers, META, torch.bfloat16))
    model.use_elementwise(Fused())
    return model


def stock_forward(key: str, gpu: Gpu) -> Forward:
    spec = SPECS[key]
    model = stock_transformer(spec, 1, META, torch.bfloat16)
    latents = meta(1, spec.dims.channels, *_latent_shape(spec))
    tokens = spec.tokens(spec.frames, spec.size[1], spec.size[0])
    # For the 5B, diffusers gives each token a timestep of its own.
    timesteps = meta(1, tokens) if spec.image == "latent" else meta(1)
    text = meta(1, TEXT_LENGTH, spec.dims.text)
    given: list[Any] = []
    model.blocks[0].register_forward_pre_hook(lambda _, args: given.append(args))
    whole = _second_call(lambda: model(latents, timesteps, text), gpu)
    block = _second_call(lambda: model.blocks[0](*given[0]), gpu)
    return Forward(block, _seconds(whole) - _seconds(block))


def our_forward(key: str, gpu: Gpu) -> Forward:
    spec = SPECS[key]
    grid = SHAPES[key].grid
    width = spec.dims.heads * spec.dims.head_size
    model = _fused_transformer(spec, 1)
    latents = meta(1, spec.dims.channels, *_latent_shape(spec))
    context = Context(meta(1, 100, spec.dims.text))
    whole = _second_call(lambda: model(latents, meta(1, 1), context), gpu)
    x = meta(1, grid[0], grid[1] * grid[2], width)
    rope = rope_table(grid, spec.dims.head_size, META)
    inputs = (x, meta(1, 1, 6, width), rope, context, dense_attention, Site(grid))
    block = _second_call(lambda: model.blocks[0](*inputs), gpu)
    return Forward(block, _seconds(whole) - _seconds(block))


def decode(spec: ModelSpec, decoder: str, gpu: Gpu) -> tuple[float, Count]:
    """The seconds for a clip's first latent frame, and the count of each later one."""
    latents = meta(1, spec.dims.channels, 3, *_latent_shape(spec)[1:], dtype=torch.float32)
    frames: Iterator[Tensor]
    if decoder == "tiny":
        tiny = TinyDecoder(tiny_decoder_weights(spec.dims.channels, spec.stride[1] // 8), META)
        frames = tiny.stream(latents, tiny.new_cache())
    else:
        dtype = torch.bfloat16 if "bf16" in decoder else torch.float32
        elementwise = Fused() if "fused" in decoder else EAGER
        model = prepare_decoder(stock_vae(spec, META), dtype, elementwise)
        frames = Vae(model, Residency(META, "none")).decode(latents)
    counts = []
    for _ in range(3):
        with counting(gpu) as count:
            next(frames)
        counts.append(count)
    return _seconds(counts[0]), counts[-1]


def decode_seconds(spec: ModelSpec, decoder: str, gpu: Gpu) -> float:
    first, later = decode(spec, decoder, gpu)
    return first + (_latent_shape(spec)[0] - 1) * _seconds(later)


def render_seconds(key: str, gpu: Gpu, stock: Forward, ours: Forward) -> dict[str, float]:
    spec = SPECS[key]
    layers = spec.dims.layers
    forwards = _BRANCHES * spec.steps
    dense = forwards * ours.seconds(layers) + decode_seconds(spec, "fused", gpu)
    # The warm-up steps stay dense, and so does the first layer.
    sparse_calls = _BRANCHES * (spec.steps - Schedule(spec.steps).dense_steps) * (layers - 1)
    saved = ours.block.total("self-attention").cautious - sparse_seconds(SHAPES[key], gpu)
    return {
        "diffusers": forwards * stock.seconds(layers) + decode_seconds(spec, "diffusers", gpu),
        "dense": dense,
        "sparse": dense - sparse_calls * saved,
    }


def causal_block_seconds(spec: ModelSpec, gpu: Gpu) -> float:
    """The steps of one block, and its pass at timestep 0, once the window is full."""
    assert spec.causal is not None
    noise = meta(1, spec.dims.channels, spec.causal.block, *_latent_shape(spec)[1:], dtype=torch.float32)
    sampler = Renoise(shifted_levels(spec.steps, spec.shift), lambda: noise)
    seconds = []
    for layers in (1, 2):
        model = _fused_transformer(spec, layers)
        rollout = Rollout(model, spec.causal, meta(1, 100, spec.dims.text), dense_attention, torch.bfloat16)
        for _ in range(spec.causal.window // spec.causal.block + 1):
            with counting(gpu) as count:
                list(rollout.block(noise, sampler))
        seconds.append(_seconds(count))
    return seconds[0] + (spec.dims.layers - 1) * (seconds[1] - seconds[0])


def stream_rates(alias: str, gpu: Gpu = H100) -> dict[str, float]:
    """Frames a second, by decoder."""
    spec = MODELS[alias]
    assert spec.causal is not None
    denoising = causal_block_seconds(spec, gpu) / spec.causal.block
    return {name: spec.stride[0] / (denoising + _seconds(decode(spec, name, gpu)[1])) for name in DECODERS}


def speed_ups(key: str, gpu: Gpu = H100) -> dict[str, float]:
    stock = stock_forward(key, gpu)
    ours = our_forward(key, gpu)
    seconds = render_seconds(key, gpu, stock, ours)
    return {
        "dense_block": _seconds(stock.block) / _seconds(ours.block),
        "render": seconds["diffusers"] / seconds["sparse"],
    }


def describe(key: str, gpu: Gpu = H100) -> str:
    stock = stock_forward(key, gpu)
    ours = our_forward(key, gpu)
    lines = ["diffusers' block", stock.block.table(), "Our dense block", ours.block.table()]
    lines.append(f"A dense block: {_seconds(stock.block) / _seconds(ours.block):.2f}x")
    lines += [f"Decoding a clip, {name}: {decode_seconds(SPECS[key], name, gpu):.2f} s" for name in DECODERS]
    seconds = render_seconds(key, gpu, stock, ours)
    lines += [f"A render, {name}: {time:.0f} s, {seconds['diffusers'] / time:.2f}x" for name, time in seconds.items()]
    if key == "1.3b":
        for alias in ("self-forcing", "longlive"):
            lines += [f"{alias}, decoder {name}: {rate:.1f} fps" for name, rate in stream_rates(alias, gpu).items()]
    return "\n".join(lines)
