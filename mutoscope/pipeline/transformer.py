"""Wan's forward pass, over diffusers' modules.

Hidden states are [batch, frames, tokens a frame, width], so a timestep per frame is a broadcast.
The casts to fp32 are part of Wan's numerics.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Self, cast

import torch
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel, WanTransformerBlock
from torch import Tensor

from mutoscope.attention._dense import dense_attention
from mutoscope.attention._seam import Attention, Grid, Site

TEXT_LENGTH = 512
_CPU_CHUNK = 2048  # tokens whose feed-forward activations still reuse warm memory


@dataclass
class Context:
    """A prompt as one transformer sees it. Each block leaves its text keys and values here on first use."""

    text: Tensor  # [batch, at most TEXT_LENGTH, text width], without padding
    _embedded: Tensor | None = None
    _bias: Tensor | None = None
    _keys: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


class Block(WanTransformerBlock):
    def forward(  # type: ignore[override]
        self, x: Tensor, modulation: Tensor, rope: Tensor, context: Context, attention: Attention, site: Site
    ) -> Tensor:
        # Filled here, not up front, so that offload hooks have brought the weights in.
        if site.layer not in context._keys:
            context._keys[site.layer] = self._text_keys(context._embedded)
        modulation = (self.scale_shift_table + modulation.float()).expand(-1, x.shape[1], -1, -1)
        size = max(1, _CPU_CHUNK // x.shape[2]) if x.is_cpu else x.shape[1]
        chunks = [slice(start, start + size) for start in range(0, x.shape[1], size)]

        projected = zip(*(self._project(x[:, c], modulation[:, c], rope[c]) for c in chunks), strict=True)
        q, k, v = (_join(parts) for parts in projected)
        del projected
        attended = attention(q, k, v, site).reshape(x.shape)
        del q, k, v
        keys = context._keys[site.layer]
        return _join([self._finish(x[:, c], attended[:, c], modulation[:, c], keys, context._bias) for c in chunks])

    def _text_keys(self, text: Tensor | None) -> tuple[Tensor, Tensor]:
        attn = self.attn2
        return self._heads(attn.norm_k(attn.to_k(text))), self._heads(attn.to_v(text))

    def _heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1, self.attn1.heads, x.shape[-1] // self.attn1.heads)

    def _project(self, x: Tensor, modulation: Tensor, rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        attn = self.attn1
        shift, scale = modulation[:, :, :2].chunk(2, 2)
        x = (self.norm1(x.float()) * (1 + scale) + shift).type_as(x)
        q, k = self._heads(attn.norm_q(attn.to_q(x))), self._heads(attn.norm_k(attn.to_k(x)))
        return rotate(q, rope), rotate(k, rope), self._heads(attn.to_v(x))

    def _finish(
        self, x: Tensor, attended: Tensor, modulation: Tensor, keys: tuple[Tensor, Tensor], bias: Tensor | None
    ) -> Tensor:
        gate, shift, scale, ffn_gate = modulation[:, :, 2:].chunk(4, 2)
        x = (x.float() + self.attn1.to_out[0](attended) * gate).type_as(x)

        attn = self.attn2
        q = self._heads(attn.norm_q(attn.to_q(self.norm2(x.float()).type_as(x))))
        x = x + attn.to_out[0](dense_attention(q, *keys, bias=bias).reshape(x.shape))

        hidden = self.ffn((self.norm3(x.float()) * (1 + scale) + shift).type_as(x))
        return (x.float() + hidden.float() * ffn_gate).type_as(x)


class Transformer(WanTransformer3DModel):
    @classmethod
    def adopt(cls, model: WanTransformer3DModel) -> Self:
        """Give a loaded diffusers model this forward, in place."""
        model.__class__ = cls
        for block in model.blocks:
            block.__class__ = Block
        return cast(Self, model)

    def forward(  # type: ignore[override]
        self,
        latents: Tensor,
        timesteps: Tensor,
        context: Context,
        attention: Attention = dense_attention,
        step: int = 0,
        branch: Any = None,
    ) -> Tensor:
        """The flow's velocity at `latents` [batch, channels, frames, h, w]. `timesteps` is [batch, frames or 1]."""
        x = self.patch_embedding(latents)
        grid = (x.shape[2], x.shape[3], x.shape[4])
        x = x.flatten(3).permute(0, 2, 3, 1).contiguous()
        if context._embedded is None:
            self._embed(context, latents.dtype)
        embedder = self.condition_embedder
        time = embedder.timesteps_proj(timesteps.flatten()).to(next(embedder.time_embedder.parameters()).dtype)
        time = embedder.time_embedder(time).to(latents.dtype).unflatten(0, timesteps.shape)
        modulation = embedder.time_proj(embedder.act_fn(time)).unflatten(2, (6, -1))
        rope = rope_table(grid, self.config.attention_head_dim, x.device)

        for layer, block in enumerate(self.blocks):
            x = block(x, modulation, rope, context, attention, Site(grid, layer, step, branch))

        shift, scale = (self.scale_shift_table.to(x.device) + time[:, :, None]).chunk(2, 2)
        x = self.proj_out((self.norm_out(x.float()) * (1 + scale) + shift).type_as(x))
        x = x.reshape(len(x), *grid, *self.config.patch_size, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
        return x.flatten(6, 7).flatten(4, 5).flatten(2, 3)

    def _embed(self, context: Context, dtype: torch.dtype) -> None:
        text = context.text.to(dtype)
        padding = TEXT_LENGTH - text.shape[1]
        # Wan attends to its zero padding. n equal keys are one key with a bias of log n, which needs fp32.
        if padding and dtype == torch.float32:
            context._bias = torch.zeros(1, text.shape[1] + 1, device=text.device)
            context._bias[:, -1] = math.log(padding)
            padding = 1
        context._embedded = self.condition_embedder.text_embedder(torch.nn.functional.pad(text, (0, 0, 0, padding)))


def rope_table(grid: Grid, head_size: int, device: torch.device) -> Tensor:
    """[frames, tokens a frame, 2 (cos, sin), head size / 2], computed so that no table limits the length."""
    spatial = 2 * (head_size // 6)
    axes = []
    for axis, width in enumerate((head_size - 2 * spatial, spatial, spatial)):
        rates = 10000.0 ** -(torch.arange(0, width, 2, dtype=torch.float64, device=device) / width)
        angles = torch.arange(grid[axis], dtype=torch.float64, device=device)[:, None] * rates
        shape = [grid[axis] if other == axis else 1 for other in range(3)]
        turns = torch.stack([angles.cos(), angles.sin()], 1).float()
        axes.append(turns.view(*shape, 2, width // 2).expand(*grid, -1, -1))
    return torch.cat(axes, -1).flatten(1, 2)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Rotary position embedding of x [batch, tokens, heads, dim]."""
    cos, sin = rope.flatten(0, 1)[:, None].unbind(2)
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2).type_as(x)


def _join(parts: Any) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
