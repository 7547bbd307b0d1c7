"""The known checkpoints. Wan's defaults and negative prompt are the Wan team's, from their official configs."""

from dataclasses import replace
from pathlib import Path

from mutoscope.models.spec import ModelSpec

_NEGATIVE = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，"
    "JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，"
    "手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)
_DEMO = Path(__file__).parent.parent / "demo"
_720P = (1280, 720)


def _wan(alias: str, repository: str) -> ModelSpec:
    return ModelSpec(alias, f"Wan-AI/{repository}-Diffusers", negative_prompt=_NEGATIVE)


_ROWS = (
    ModelSpec("demo", str(_DEMO / "base"), (64, 64), 33, steps=20, shift=3.0, guidance=2.0, image="latent"),
    replace(_wan("wan2.1-1.3b", "Wan2.1-T2V-1.3B"), shape=(12, 30, 16)),
    replace(_wan("wan2.1-14b", "Wan2.1-T2V-14B"), size=_720P, shape=(40, 40, 16)),
    replace(
        _wan("wan2.2-5b", "Wan2.2-TI2V-5B"),
        size=(1280, 704),
        frames=121,
        fps=24,
        stride=(4, 16),
        image="latent",
        shape=(24, 30, 48),
    ),
    replace(
        _wan("wan2.2-t2v-a14b", "Wan2.2-T2V-A14B"),
        size=_720P,
        steps=40,
        shift=12.0,
        guidance=4.0,
        guidance_2=3.0,
        boundary=0.875,
        shape=(40, 40, 16),
    ),
)
MODELS = {row.name: row for row in _ROWS}
