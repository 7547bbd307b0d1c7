"""The transformer's training set: clips encoded once by the trained VAE."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from training.scenes import FRAMES, SCENES, SIZE, Scene, draw, retoned
from training.vae import encode

CLIPS = 64 * len(SCENES)
_FADE_FRAMES = 16


class Latents(NamedTuple):
    clips: Tensor  # [clips, channels, frames, h, w], not yet normalised
    scenes: Tensor  # indices into SCENES
    continued: Tensor  # clips that only make sense after a given first frame

    def normalised(self) -> Tensor:
        return (self.clips - self.clips.mean((0, 2, 3, 4), keepdim=True)) / self.clips.std((0, 2, 3, 4), keepdim=True)


def _clip(scene: Scene, kind: int) -> Tensor:
    """Most clips are true to the prompt. Some keep another light, and a few fade in from another scene's look."""
    start = torch.rand(2) * SIZE
    if kind < 10:
        return draw(scene, start, scene.palette)
    if kind < 15:
        return draw(scene, start, retoned(scene.palette))
    other = SCENES[int(torch.randint(len(SCENES), ()))]
    fade = (torch.arange(FRAMES) / _FADE_FRAMES).clamp(max=1)[:, None, None]
    return torch.lerp(draw(scene, start, other.palette), draw(scene, start, scene.palette), fade)


def encoded(vae: Any, folder: Path) -> Latents:
    path = folder / "latents.pt"
    if not path.exists():
        torch.manual_seed(0)
        scenes, kinds = torch.arange(CLIPS) % len(SCENES), torch.arange(CLIPS) // len(SCENES) % 16
        clips = []
        for batch in torch.stack([scenes, kinds], 1).split(8):
            clips.append(encode(vae, torch.stack([_clip(SCENES[scene], kind) for scene, kind in batch.tolist()]))[0])
        torch.save((torch.cat(clips).contiguous(), scenes, kinds >= 10), path)
    return Latents(*torch.load(path, weights_only=True))
