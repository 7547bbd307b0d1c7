"""Autoregressive video, a block of latent frames at a time, after Self-Forcing (Huang et al., 2025)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mutoscope.attention.seam import Attention
from mutoscope.extend.kv_cache import KvCache
from mutoscope.models.spec import Causal
from mutoscope.pipeline.denoise import denoise
from mutoscope.pipeline.sampling import Sampler
from mutoscope.pipeline.transformer import Context, Transformer


class Rollout:
    """The latents of one video. Its time and memory for a block do not depend on how many came before."""

    def __init__(self, model: Transformer, causal: Causal, text: Tensor, dense: Attention, dtype: torch.dtype) -> None:
        self._model, self._causal, self._dtype = model, causal, dtype
        self._cache, self._context = KvCache(causal, dense), Context(text)
        self._end = 0
        self._recent: Tensor | None = None  # the clean latents in the window, after the sink
        self._unseen = 0  # how many of those the cache has yet to see clean

    def switch(self, text: Tensor) -> None:
        """As LongLive does (Yang et al., 2025): the window is read again under the new prompt, and the sink stays."""
        self._remember()
        self._context = Context(text)
        if self._recent is not None:
            self._unseen = min(self._causal.window, self._end) - self._causal.sink

    def block(self, noise: Tensor, sampler: Sampler) -> Iterator[Tensor]:
        """The latents after each step. The last are clean."""
        self._remember()
        for latents, _ in denoise(lambda x, timestep, step: self._forward(x, timestep, self._end), sampler, noise):
            yield latents
        kept = latents if self._recent is None else torch.cat([self._recent, latents], 2)
        self._recent, self._unseen = kept[:, :, -self._causal.window :], latents.shape[2]
        self._end += latents.shape[2]

    def _remember(self) -> None:
        """The pass at timestep 0. It waits until it is needed, so that a block's frames need not wait for it."""
        if self._recent is not None and self._unseen > 0:
            self._forward(self._recent[:, :, -self._unseen :], torch.zeros(()), self._end - self._unseen)
        self._unseen = 0

    def _forward(self, latents: Tensor, timestep: Tensor, start: int) -> Tensor:
        self._cache.start = start
        timesteps = timestep.view(1, 1).to(latents.device)
        return self._model(latents.to(self._dtype), timesteps, self._context, self._cache, start=start)
