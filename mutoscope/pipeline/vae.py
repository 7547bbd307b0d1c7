"""Between pixels and normalised latents. Pixels are [frames, height, width, 3] in 0..1."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, unpatchify
from torch import Tensor

from mutoscope.events import Pixels
from mutoscope.pipeline.residency import Residency, out_of_memory

log = logging.getLogger(__name__)


class _Conv(WanCausalConv3d):
    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # For one small video, torch picks a fallback that is several times slower.
        if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            return torch.mkldnn_convolution(x, weight, bias, self.padding, self.stride, self.dilation, self.groups)
        return super()._conv_forward(x, weight, bias)


class Vae:
    def __init__(self, model: Any, residency: Residency) -> None:
        self.model, self._residency = model, residency
        self.channels: int = model.config.z_dim
        self._mean = torch.tensor(model.config.latents_mean, device=residency.device).view(1, -1, 1, 1, 1)
        self._scale = 1 / torch.tensor(model.config.latents_std, device=residency.device).view(1, -1, 1, 1, 1)
        for module in model.modules():
            if type(module) is WanCausalConv3d:
                module.__class__ = _Conv

    def encode(self, pixels: Tensor) -> Tensor:
        video = pixels.to(self._residency.device).permute(3, 0, 1, 2)[None] * 2 - 1
        return (self._residency.use(self.model).encode(video).latent_dist.mode() - self._mean) * self._scale

    @functools.cached_property
    def _to_colours(self) -> Tensor:
        """[channels + 1, 3]: the least-squares map from a latent to the colour of its patch."""
        colours = torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(0))
        image = torch.nn.functional.interpolate(colours[None], (256, 256), mode="bilinear")
        latents = self.encode(image.permute(0, 2, 3, 1))[0, :, 0].cpu()
        wanted = torch.nn.functional.adaptive_avg_pool2d(image[0], latents.shape[1]).flatten(1).T
        known = torch.nn.functional.pad(latents.flatten(1).T, (0, 1), value=1)
        return torch.linalg.solve(known.T @ known + 0.1 * torch.eye(known.shape[1]), known.T @ wanted)

    def sketch(self, latents: Tensor) -> Pixels:
        """Three frames side by side at the latents' own size, without running the decoder."""
        count = latents.shape[2]
        frames = latents[0, :, sorted({0, count // 2, count - 1})].permute(2, 1, 3, 0).flatten(1, 2).cpu()
        colours = frames @ self._to_colours[:-1] + self._to_colours[-1]
        return to_pixels(colours.nan_to_num().clamp(0, 1))

    def new_cache(self) -> list[Any]:
        return [None] * sum(isinstance(module, WanCausalConv3d) for module in self.model.decoder.modules())

    def stream(self, latents: Tensor, cache: list[Any]) -> Iterator[Tensor]:
        """Pixels as they are decoded, continuing from `cache`. A video's first frame comes alone."""
        for latent in latents.split(1, 2):
            model = self._residency.use(self.model)
            x = model.post_quant_conv(latent / self._scale + self._mean)
            x = model.decoder(x, feat_cache=cache, feat_idx=[0], first_chunk=cache[0] is None)
            yield _pixels(unpatchify(x, model.config.patch_size or 1))

    def decode(self, latents: Tensor, tiled: bool = False) -> Iterator[Tensor]:
        """A whole clip. If memory runs out, the frames still missing are decoded in tiles."""
        done = 0
        if not tiled:
            try:
                for pixels in self.stream(latents, self.new_cache()):
                    done += len(pixels)
                    yield pixels
                return
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            # Only out here has the traceback let go of the failed attempt's tensors.
            log.warning("Out of memory while decoding; trying again in tiles.")
            self._residency.recover()
        try:
            video = self._residency.use(self.model).tiled_decode(latents / self._scale + self._mean).sample
        finally:
            self.model.clear_cache()
        yield from map(_pixels, video[:, :, done:].split(4, 2))


def _pixels(video: Tensor) -> Tensor:
    return video[0].permute(1, 2, 3, 0) / 2 + 0.5


def to_pixels(frames: Tensor) -> Pixels:
    """Rounded: truncation would lose half a level."""
    return (frames * 255).round().byte().contiguous().cpu().numpy()
