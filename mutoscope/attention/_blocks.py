"""Tokens laid out in equal blocks, and the plan that a kernel carries out on them."""

import functools
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mutoscope.attention._protocol import Grid


class Layout(NamedTuple):
    """Which token sits in each slot. A block's real tokens come first; what its other slots name is ignored."""

    queries: Tensor  # [heads or 1, blocks, block size]
    keys: Tensor  # the same
    sizes: Tensor  # [blocks]: real tokens
    padding: Tensor  # flat indices of the other slots


class Blocks(NamedTuple):
    q: Tensor  # [heads, blocks, block size, dim], zero in the padding
    k: Tensor
    v: Tensor
    q_mean: Tensor  # [heads, blocks, dim], over real tokens
    k_mean: Tensor
    v_mean: Tensor
    rows: Tensor  # [heads, blocks, block size]: each query's place in raster order
    sizes: Tensor
    tokens: int

    @property
    def scale(self) -> float:
        return self.q.shape[-1] ** -0.5

    @property
    def real(self) -> Tensor:
        """[blocks, block size]: true where a slot holds a token."""
        return torch.arange(self.q.shape[2], device=self.q.device) < self.sizes[:, None]

    def only(self, heads: Tensor) -> "Blocks":
        q, k, v, q_mean, k_mean, v_mean, rows = (part[heads] for part in self[:7])
        return Blocks(q, k, v, q_mean, k_mean, v_mean, rows, self.sizes, self.tokens)


class Plan(NamedTuple):
    """For a query q of block i, scaled by 1/sqrt(dim):

    e_u = exp(q.k_u)                      for tokens u of the blocks that i keeps
    w_j = exp(q.k_mean_j + bias_ij)       for the other blocks j;  T = sum of w_j
    out = (sum e_u v_u + sum w_j v_mean_j + T (q slope + offset_i)) / (sum e_u + T)
    """

    keep: Tensor  # [heads, query blocks, key blocks], bool
    bias: Tensor  # the same shape; -inf where kept
    slope: Tensor  # [heads, dim, dim]
    offset: Tensor  # [heads, query blocks, dim]


class Kernels(Hashable, Protocol):
    """The four passes over the tokens. `_reference`, `_cpu`, `_native` and `_triton` each provide them."""

    def log_masses(self, blocks: Blocks) -> Tensor:
        """[heads, i, j]: log of the sum of exp(q_mean_i.k_u) over the tokens u of block j."""
        ...

    def shares(self, blocks: Blocks, bias: Tensor) -> Tensor:
        """[heads, i, j]: the mean, over the queries q of block i, of the softmax over j of q.k_mean_j + bias_ij."""
        ...

    def weighted_values(self, blocks: Blocks, shift: Tensor) -> Tensor:
        """[heads, i, dim]: the sum of exp(q_mean_i.k_u + shift_ij) v_u over all tokens."""
        ...

    def attend(self, blocks: Blocks, plan: Plan) -> Tensor:
        """The plan's output, [tokens, heads, dim] in raster order."""
        ...


def wide(x: Tensor) -> Tensor:
    """In fp32, or in fp64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def pack(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Blocks:
    """Gather q, k and v [tokens, heads, dim] into blocks."""
    tokens, heads, dim = q.shape
    head = torch.arange(heads, device=q.device)[:, None, None]
    packed, means = [], []
    for x, slots in ((q, layout.queries), (k, layout.keys), (v, layout.keys)):
        rows = slots.long() * heads + head
        x = x.reshape(-1, dim).index_select(0, rows.flatten()).view(heads, -1, dim).index_fill_(1, layout.padding, 0)
        packed.append(x.view(*rows.shape, dim))
        total = packed[-1].sum(2, dtype=torch.promote_types(x.dtype, torch.float32))
        means.append((total / layout.sizes[:, None]).to(x.dtype))
    places = layout.queries.expand(heads, -1, -1).contiguous()
    return Blocks(packed[0], packed[1], packed[2], means[0], means[1], means[2], places, layout.sizes, tokens)


def packed_layout(queries: Tensor, keys: Tensor, block: int) -> Layout:
    """Cut two orders [heads or 1, tokens] into runs of `block`. Only the last run is ragged."""
    tokens, device = queries.shape[1], queries.device
    spare = -tokens % block
    queries, keys = (torch.nn.functional.pad(x.int(), (0, spare)).unflatten(1, (-1, block)) for x in (queries, keys))
    sizes = (tokens - torch.arange(0, tokens, block, device=device, dtype=torch.int32)).clamp(max=block)
    return Layout(queries, keys, sizes, torch.arange(tokens, tokens + spare, device=device))


def tile_slots(grid: Grid) -> Tensor:
    """[tiles, 64]: the tokens of each 4x4x4 tile, and -1 where the tile overhangs the grid."""
    t, h, w = grid
    index = torch.nn.functional.pad(torch.arange(t * h * w).view(grid), (0, -w % 4, 0, -h % 4, 0, -t % 4), value=-1)
    return index.unfold(0, 4, 4).unfold(1, 4, 4).unfold(2, 4, 4).reshape(-1, 64)


@functools.lru_cache(8)
def tile_layout(grid: Grid, device: torch.device) -> Layout:
    """Tiles with no padding between them. Whole ones come first, so that the edges' do not shift them off a block."""
    slots = tile_slots(grid)
    slots = slots[(slots < 0).sum(1).argsort(stable=True)]
    order = slots[slots >= 0][None].to(device)
    return packed_layout(order, order, 64)
