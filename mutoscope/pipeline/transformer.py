"""Wan's forward pass, over diffusers' modules.

Hidden states are [batch, frames, tokens a frame, width], so a timestep per frame is a broadcast.
The casts to fp32 are part of Wan's numerics.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, Self, cast

import torch
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel, WanTransformerBlock
from torch import Tensor

from mutoscope.attention.seam import Attention, Grid, Site, dense_attention

TEXT_LENGTH = 512
# Tokens at a time outside attention. It bounds the feed-forward's memory, which on a CPU then stays warm.
CPU_CHUNK, GPU_CHUNK = 2048, 16384
Keys = list[tuple[Tensor, Tensor]]  # cross-attention's keys and values: the text's, then any image's


@dataclass
class Context:
    """A prompt as one transformer sees it. Each block leaves its text keys and values here on first use."""

    text: Tensor  # [batch, at most TEXT_LENGTH, text width], without padding
    image: Tensor | None = None  # CLIP's features
    _embedded: list[Tensor] = field(default_factory=list)
    _bias: Tensor | None = None
    _keys: dict[int, Keys] = field(default_factory=dict)


@dataclass
class Residual:
    """What the blocks last added to their input. With `reuse`, the next forward adds it again and skips them."""

    value: Tensor | None = None
    reuse: bool = False


class Block(WanTransformerBlock):
    def forward(
        self, x: Tensor, modulation: Tensor, rope: Tensor, context: Context, attention: Attention, site: Site
    ) -> Tensor:
        # Filled here, not up front, so that offload hooks have brought the weights in.
        if site.layer not in context._keys:
            context._keys[site.layer] = self._context_keys(*context._embedded)
        modulation = (self.scale_shift_table + modulation.float()).expand(-1, x.shape[1], -1, -1)
        size = max(1, (CPU_CHUNK if x.is_cpu else GPU_CHUNK) // x.shape[2])
        chunks = [slice(start, start + size) for start in range(0, x.shape[1], size)]

        projected = zip(*(self._project(x[:, c], modulation[:, c], rope[c]) for c in chunks), strict=True)
        q, k, v, *gate = (_join(parts) for parts in projected)
        del projected
        attended = attention(q, k, v, site._replace(gate=gate[0]) if gate else site).reshape(x.shape)
        del q, k, v, gate
        keys = context._keys[site.layer]
        return _join([self._finish(x[:, c], attended[:, c], modulation[:, c], keys, context._bias) for c in chunks])

    def _context_keys(self, text: Tensor, image: Tensor | None = None) -> Keys:
        attn = self.attn2
        pairs = [(attn.norm_k(attn.to_k(text)), attn.to_v(text))]
        if image is not None:
            pairs.append((attn.norm_added_k(attn.add_k_proj(image)), attn.add_v_proj(image)))
        return [(self._heads(k), self._heads(v)) for k, v in pairs]

    def _heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1, self.attn1.heads, x.shape[-1] // self.attn1.heads)

    def _project(self, x: Tensor, modulation: Tensor, rope: Tensor) -> list[Tensor]:
        attn = self.attn1
        shift, scale = modulation[:, :, :2].chunk(2, 2)
        x = (self.norm1(x.float()) * (1 + scale) + shift).type_as(x)
        q, k = self._heads(attn.norm_q(attn.to_q(x))), self._heads(attn.norm_k(attn.to_k(x)))
        gate = [self._heads(self.to_gate_compress(x))] if hasattr(self, "to_gate_compress") else []
        return [rotate(q, rope), rotate(k, rope), self._heads(attn.to_v(x)), *gate]

    def _finish(self, x: Tensor, attended: Tensor, modulation: Tensor, keys: Keys, bias: Tensor | None) -> Tensor:
        gate, shift, scale, ffn_gate = modulation[:, :, 2:].chunk(4, 2)
        x = (x.float() + self.attn1.to_out[0](attended) * gate).type_as(x)

        attn = self.attn2
        q = self._heads(attn.norm_q(attn.to_q(self.norm2(x.float()).type_as(x))))
        attended = dense_attention(q, *keys[0], bias=bias)
        for image in keys[1:]:
            attended = attended + dense_attention(q, *image)
        x = x + attn.to_out[0](attended.reshape(x.shape))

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

    def compile_blocks(self, **options: Any) -> None:
        """Compile the tensor-only halves of a block. Attention stays eager, so layers and steps share graphs."""
        for name in ("_project", "_finish"):
            compiled = torch.compile(getattr(Block, name), **options)
            for block in self.blocks:
                setattr(block, name, functools.partial(compiled, block))

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        context: Context,
        attention: Attention = dense_attention,
        step: int = 0,
        branch: Any = None,
        residual: Residual | None = None,
        start: int = 0,
    ) -> Tensor:
        """The flow's velocity at `latents` [batch, channels, frames, h, w]. `timesteps` is [batch, frames or 1].

        `start` is the first frame's position in time.
        """
        x = self.patch_embedding(latents)
        grid = (x.shape[2], x.shape[3], x.shape[4])
        x = x.flatten(3).permute(0, 2, 3, 1).contiguous()
        if not context._embedded:
            self._embed(context, latents.dtype)
        embedder = self.condition_embedder
        time = embedder.timesteps_proj(timesteps.flatten()).to(next(embedder.time_embedder.parameters()).dtype)
        time = embedder.time_embedder(time).to(latents.dtype).unflatten(0, timesteps.shape)
        modulation = embedder.time_proj(embedder.act_fn(time)).unflatten(2, (6, -1))
        rope = rope_table(grid, self.config.attention_head_dim, x.device, start)

        if residual and residual.reuse:
            x = x + residual.value
        else:
            before = x if residual else None
            for layer, block in enumerate(self.blocks):
                x = block(x, modulation, rope, context, attention, Site(grid, layer, step, branch))
            if residual:
                residual.value = x - before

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
        context._embedded.append(
            self.condition_embedder.text_embedder(torch.nn.functional.pad(text, (0, 0, 0, padding)))
        )
        if context.image is not None:
            context._embedded.append(self.condition_embedder.image_embedder(context.image.to(dtype)))


def rope_table(grid: Grid, head_size: int, device: torch.device, start: int = 0) -> Tensor:
    """[frames, tokens a frame, 2 (cos, sin), head size / 2], computed so that no table limits the length."""
    spatial = 2 * (head_size // 6)
    axes = []
    for axis, width in enumerate((head_size - 2 * spatial, spatial, spatial)):
        rates = 10000.0 ** -(torch.arange(0, width, 2, dtype=torch.float64, device=device) / width)
        first = 0 if axis else start
        angles = torch.arange(first, first + grid[axis], dtype=torch.float64, device=device)[:, None] * rates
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
