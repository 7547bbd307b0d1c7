"""The known checkpoints. Wan's defaults and negative prompt are the Wan team's, from their official configs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mutoscope.models.spec import Causal, Dims, HubFile, ModelSpec, Weights

_NEGATIVE = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，"
    "JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，"
    "手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)
_DEMO = Path(__file__).parent.parent / "demo"
_720P = (1280, 720)
FASTWAN_LEVELS = (1.0, 0.757, 0.522)


def _wan(alias: str, repository: str, dims: Dims, negative: str = "", **more: Any) -> ModelSpec:
    return ModelSpec(alias, f"Wan-AI/{repository}-Diffusers", dims, negative_prompt=negative + _NEGATIVE, **more)


def _four_steps(alias: str, base: ModelSpec, source: str, *paths: str) -> ModelSpec:
    """A base checkpoint under its distillation LoRAs, with the settings that their makers give."""
    loras = tuple(HubFile(source, f"{path}.safetensors") for path in paths)
    return replace(base, name=alias, loras=loras, sampler="euler", steps=4, shift=5.0, guidance=1.0, guidance_2=None)


def _lightning(alias: str, base: ModelSpec, folder: str) -> ModelSpec:
    paths = (f"{folder}-4steps-lora-rank64-Seko-V1/{expert}_noise_model" for expert in ("high", "low"))
    return _four_steps(alias, base, "lightx2v/Wan2.2-Lightning", *paths)


def _fastwan(alias: str, base: ModelSpec, repository: str, **more: Any) -> ModelSpec:
    source = f"FastVideo/{repository}-Diffusers"
    return replace(
        base, name=alias, source=source, sampler="renoise", levels=FASTWAN_LEVELS, steps=3, guidance=1.0, **more
    )


def _causal(alias: str, base: ModelSpec, causal: Causal, weights: Weights) -> ModelSpec:
    few_steps: dict[str, Any] = {"sampler": "renoise", "steps": 4, "shift": 5.0, "guidance": 1.0}
    return replace(base, name=alias, causal=causal, weights=weights, image="none", negative_prompt="", **few_steps)


_14B, _14B_IMAGE = Dims(40, 40, 13824, 16), Dims(40, 40, 13824, 36)
_CLIP: dict[str, Any] = {"negative": "镜头晃动，", "image": "channels", "clip_vision": True, "steps": 40}
_EXPERTS: dict[str, Any] = {"size": _720P, "steps": 40}

_demo = ModelSpec(
    "demo",
    str(_DEMO / "base"),
    Dims(8, 5, 384, 8, 16, 64),
    (64, 64),
    33,
    steps=20,
    shift=3.0,
    guidance=2.0,
    image="latent",
)
_small = _wan("wan2.1-1.3b", "Wan2.1-T2V-1.3B", Dims(12, 30, 8960, 16))
_large = _wan("wan2.1-14b", "Wan2.1-T2V-14B", _14B, size=_720P)
_i2v_480p = _wan("wan2.1-i2v-480p", "Wan2.1-I2V-14B-480P", _14B_IMAGE, shift=3.0, **_CLIP)
_i2v_720p = _wan("wan2.1-i2v-720p", "Wan2.1-I2V-14B-720P", _14B_IMAGE, size=_720P, **_CLIP)
_flf2v = replace(
    _i2v_720p,
    name="wan2.1-flf2v",
    source="Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers",
    negative_prompt="镜头切换，" + _i2v_720p.negative_prompt,
    steps=50,
    shift=16.0,
    last_image="required",
)
_5b = _wan(
    "wan2.2-5b",
    "Wan2.2-TI2V-5B",
    Dims(24, 30, 14336, 48),
    size=(1280, 704),
    frames=121,
    fps=24,
    stride=(4, 16),
    image="latent",
)
_t2v_a14b = _wan(
    "wan2.2-t2v-a14b", "Wan2.2-T2V-A14B", _14B, shift=12.0, guidance=4.0, guidance_2=3.0, boundary=0.875, **_EXPERTS
)
_i2v_a14b = _wan(
    "wan2.2-i2v-a14b",
    "Wan2.2-I2V-A14B",
    _14B_IMAGE,
    guidance=3.5,
    boundary=0.9,
    image="channels",
    last_image="optional",
    **_EXPERTS,
)
_DISTILLED = "lightx2v/Wan2.1-Distill-Loras"
_LONGLIVE = "Efficient-Large-Model/LongLive-1.3B"

# A checkpoint comes before those that are derived from it.
_ROWS = (
    *(_demo, _small, _large, _i2v_480p, _i2v_720p, _flf2v, _5b, _t2v_a14b, _i2v_a14b),
    _four_steps("wan2.1-14b-4step", _large, _DISTILLED, "wan2.1_t2v_14b_lora_rank64_lightx2v_4step"),
    _four_steps("wan2.1-i2v-4step", _i2v_480p, _DISTILLED, "wan2.1_i2v_lora_rank64_lightx2v_4step"),
    _lightning("wan2.2-t2v-4step", _t2v_a14b, "Wan2.2-T2V-A14B"),
    _lightning("wan2.2-i2v-4step", _i2v_a14b, "Wan2.2-I2V-A14B"),
    _fastwan("fastwan-1.3b", _small, "FastWan2.1-T2V-1.3B", density=0.2),
    _fastwan("fastwan-14b", _large, "FastWan2.1-T2V-14B-480P", density=0.1, size=(832, 480)),
    _fastwan("fastwan-5b", _5b, "FastWan2.2-TI2V-5B-FullAttn"),
    _causal("demo-causal", _demo, Causal(3, 6), Weights(HubFile(str(_DEMO), "causal.safetensors"))),
    _causal(
        "self-forcing",
        _small,
        Causal(3, 21, trained_frames=81),
        Weights(HubFile("gdhe17/Self-Forcing", "checkpoints/self_forcing_dmd.pt"), "generator_ema"),
    ),
    _causal(
        "causal-forcing",
        _small,
        Causal(3, 21, trained_frames=81),
        Weights(HubFile("zhuhz22/Causal-Forcing", "chunkwise/causal_forcing.pt"), "generator"),
    ),
    _causal(
        "longlive",
        _small,
        Causal(3, 12, 3),
        Weights(HubFile(_LONGLIVE, "models/longlive_base.pt"), "generator", HubFile(_LONGLIVE, "models/lora.pt")),
    ),
)
MODELS = {row.name: row for row in _ROWS}
