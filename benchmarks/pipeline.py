"""Whole renders beside diffusers, dense, on random checkpoints of real layouts; and the step cache on the demo."""

import argparse
import statistics
import tempfile
from collections import deque
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch

from benchmarks.measure import CPU, Work, default_device, describe, interleaved, peak_bytes
from mutoscope import Engine, VideoRequest
from mutoscope.media.quality import psnr
from mutoscope.models.table import MODELS
from mutoscope.pipeline.parts import pick_dtype
from training.scenes import SCENES


def random_checkpoint(alias: str, folder: Path) -> None:
    """That model's transformer at its real width, with one layer; a narrow VAE; and the demo's text encoder."""
    torch.manual_seed(0)
    spec, demo = MODELS[alias], diffusers.WanPipeline.from_pretrained(MODELS["demo"].source)
    channels, newer = spec.dims.channels, spec.stride[1] == 16
    residual = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    scales = {"latents_mean": [0.0] * channels, "latents_std": [1.0] * channels}
    vae = diffusers.AutoencoderKLWan(
        base_dim=4, z_dim=channels, num_res_blocks=1, **scales, **(residual if newer else {})
    )
    shape = {
        "num_attention_heads": spec.dims.heads,
        "ffn_dim": spec.dims.ffn,
        "in_channels": channels,
        "out_channels": channels,
    }
    transformer = diffusers.WanTransformer3DModel(num_layers=1, text_dim=demo.text_encoder.config.d_model, **shape)
    diffusers.WanPipeline(
        demo.tokenizer, demo.text_encoder, vae, demo.scheduler, transformer, expand_timesteps=newer
    ).save_pretrained(folder)


def race(label: str, contenders: Mapping[str, Work], rounds: int) -> None:
    device = default_device()
    stock, ours = (peak_bytes(work, device) / 1e6 for work in contenders.values())  # also the warm-up
    slow, fast = interleaved(contenders, rounds, device, warm_up=False).values()
    print(
        f"{label:34} {slow:6.2f} s to {fast:6.2f} s ({slow / fast:.2f}x), {stock:6.0f} MB to {ours:6.0f} MB", flush=True
    )


def load(source: str) -> tuple[Any, Engine]:
    device = default_device()
    types = {"vae": torch.float32, "default": pick_dtype(None, device)}
    stock = diffusers.WanPipeline.from_pretrained(source, torch_dtype=types).to(device)
    stock.set_progress_bar_config(disable=True)
    return stock, Engine.load(source, offload="none")


def renders(stock: Any, engine: Engine, **options: Any) -> dict[str, Work]:
    request = VideoRequest(prompt="a red ball", attention="dense", **options)
    return {"diffusers": partial(stock, prompt=request.prompt, **options), "ours": partial(engine.render, request)}


@torch.no_grad()
def beside_diffusers(rounds: int) -> None:
    print(f"{describe(default_device())}; diffusers to Mutoscope, in time and in peak memory above the weights")
    demo = renders(
        *load(MODELS["demo"].source), width=64, height=64, num_frames=33, num_inference_steps=20, guidance_scale=2
    )
    race("demo", demo, 3 * rounds)
    once: dict[str, Any] = {"num_inference_steps": 1, "guidance_scale": 1}
    with tempfile.TemporaryDirectory() as folder:
        random_checkpoint("wan2.2-5b", Path(folder, "5b"))
        race(
            "5B layout, 640x352x49",
            renders(*load(f"{folder}/5b"), width=640, height=352, num_frames=49, **once),
            rounds,
        )
        random_checkpoint("wan2.1-1.3b", Path(folder, "small"))
        stock, engine = load(f"{folder}/small")
        race("1.3B layout, 416x240x33", renders(stock, engine, width=416, height=240, num_frames=33, **once), rounds)
        latents = torch.randn(1, 16, 21, 30, 52, device=default_device())
        decoders: dict[str, Work] = {
            "diffusers": partial(stock.vae.decode, latents),
            "ours": lambda: deque(engine._parts.vae.decode(latents), 0),
        }
        race("decode alone, 416x240x81", decoders, rounds)


def step_cache() -> None:
    engine, speeds, likeness = Engine.load("demo", device="cpu"), [], []
    engine.render(VideoRequest(prompt="a warm-up"))
    for seed, scene in enumerate(SCENES[::7]):
        request = {"prompt": scene.prompt, "seed": seed, "num_inference_steps": 50}
        plain, cached = (
            engine.render(VideoRequest.model_validate(request | {"step_cache": on})) for on in (False, True)
        )
        speeds.append(plain.report["timings"]["total"] / cached.report["timings"]["total"])
        likeness.append(psnr(plain.frames, cached.frames))
    speed, quality = statistics.median(speeds), statistics.median(likeness)
    print(
        f"{describe(CPU)}; {len(speeds)} prompts: {speed:.2f}x, median {quality:.1f} dB, worst {min(likeness):.1f} dB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--step-cache", action="store_true", help="time the step cache, and nothing else")
    parser.add_argument("--write", type=Path, help="only write a one-layer random checkpoint of Wan 1.3B's width here")
    args = parser.parse_args()
    if args.write:
        return random_checkpoint("wan2.1-1.3b", args.write)
    return step_cache() if args.step_cache else beside_diffusers(args.rounds)


if __name__ == "__main__":
    main()
