"""Between pixels and normalised latents, a few frames at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, unpatchify
from torch import Tensor


class Vae:
    def __init__(self, model: Any, device: torch.device) -> None:
        self.model = model
        self.channels: int = model.config.z_dim
        self._mean = torch.tensor(model.config.latents_mean, device=device).view(1, -1, 1, 1, 1)
        self._scale = 1 / torch.tensor(model.config.latents_std, device=device).view(1, -1, 1, 1, 1)

    def decode(self, latents: Tensor) -> Iterator[Tensor]:
        """Each latent frame's pixels, [frames, height, width, 3] in 0..1: one frame first, then four at a time."""
        cache = [None] * sum(isinstance(module, WanCausalConv3d) for module in self.model.decoder.modules())
        for index, latent in enumerate(latents.split(1, 2)):
            x = self.model.post_quant_conv(latent / self._scale + self._mean)
            x = self.model.decoder(x, feat_cache=cache, feat_idx=[0], first_chunk=index == 0)
            x = unpatchify(x, self.model.config.patch_size or 1)
            yield x[0].permute(1, 2, 3, 0) / 2 + 0.5
