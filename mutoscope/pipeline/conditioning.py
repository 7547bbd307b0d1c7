"""First and last frames, as data for the one denoising loop."""

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mutoscope.media.images import crop_to_shape
from mutoscope.models.spec import ModelSpec
from mutoscope.pipeline.parts import Parts


class Canvas(NamedTuple):
    """The size on the model's grid that is rendered, around the size that is delivered."""

    height: int
    width: int
    rows: slice
    columns: slice

    @classmethod
    def around(cls, spec: ModelSpec, height: int, width: int) -> "Canvas":
        full_height, full_width = (side * spec.stride[1] for side in spec.latent_shape(1, height, width)[1:])
        top, left = (full_height - height) // 2, (full_width - width) // 2
        return cls(full_height, full_width, slice(top, top + height), slice(left, left + width))

    def crop(self, frames: Tensor) -> Tensor:
        return frames[:, self.rows, self.columns]


class Still(NamedTuple):
    pixels: Tensor  # [canvas height, canvas width, 3] in 0..1
    original: Image.Image | None = None  # CLIP scales it down itself

    @classmethod
    def fitted(cls, image: Image.Image, canvas: Canvas) -> "Still":
        """The image fills the delivered frame; its edges are repeated over the rest of the canvas."""
        rows, columns = canvas.rows, canvas.columns
        size = (columns.stop - columns.start, rows.stop - rows.start)
        image = crop_to_shape(image, *size)
        margins = ((rows.start, canvas.height - rows.stop), (columns.start, canvas.width - columns.stop), (0, 0))
        pixels = np.asarray(image.resize(size, Image.Resampling.LANCZOS))
        return cls(torch.from_numpy(np.pad(pixels, margins, "edge")) / 255, image)


class Condition(NamedTuple):
    held: Tensor  # leading latent frames that stay clean; there may be none
    channels: Tensor  # joined to the latents' own; there may be none
    features: Tensor | None  # CLIP's

    def hold(self, latents: Tensor) -> Tensor:
        return torch.cat([self.held, latents[:, :, self.held.shape[2] :]], 2)

    def inputs(self, latents: Tensor, timestep: Tensor) -> tuple[Tensor, Tensor]:
        held = self.held.shape[2]
        noisy = torch.arange(latents.shape[2] if held else 1, device=latents.device) >= held
        return torch.cat([self.hold(latents), self.channels], 1), (noisy * timestep)[None]


def condition(parts: Parts, noise: Tensor, frames: int, first: Still | None, last: Still | None) -> Condition:
    """`last` is placed at frame number `frames`, which may come before the end of the latents."""
    held, channels = noise[:, :, :0], noise[:, :0]
    if first is None:
        return Condition(held, channels, None)
    if parts.spec.image == "latent":
        return Condition(parts.vae.encode(first.pixels[None]), channels, None)

    stride = parts.spec.stride[0]
    video = torch.full((1 + stride * (noise.shape[2] - 1), *first.pixels.shape), 0.5)
    given = torch.zeros(len(video), device=noise.device)
    video[0], given[0] = first.pixels, 1
    if last is not None:
        video[frames - 1 :], given[frames - 1 :] = last.pixels, 1
    # One mask channel for each pixel frame of a latent frame. The first latent frame has only one.
    mask = torch.cat([given[:1].repeat(stride - 1), given]).view(-1, stride).T[None, :, :, None, None]
    # A first-and-last checkpoint always looks at two images, also in a chain's earlier clips.
    stills = [first, last or first] if parts.spec.last_image == "required" else [first]
    features = _clip_features(parts, *parts.vision, stills) if parts.vision else None
    return Condition(held, torch.cat([mask.expand(-1, -1, -1, *noise.shape[3:]), parts.vae.encode(video)], 1), features)


def _clip_features(parts: Parts, processor: Any, encoder: Any, stills: list[Still]) -> Tensor:
    images = [s.original or Image.fromarray((s.pixels * 255).round().byte().cpu().numpy()) for s in stills]
    pixels = processor(images=images, return_tensors="pt").pixel_values.to(parts.device)
    return parts.residency.use(encoder)(pixels, output_hidden_states=True).hidden_states[-2]
