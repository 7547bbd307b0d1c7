"""Order each head's tokens so that every block holds alike ones. All of it is batched, with no host synchronisation."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from mutoscope.attention._blocks import Layout, packed_layout, tile_layout, wide
from mutoscope.attention._protocol import Grid

_RANK = 29  # dimensions that the splits look at, beside the three of position
_NEARNESS = 0.4  # how far position spreads within a tile, as a share of how far content does
_SAMPLE = 4096  # tokens that a covariance is estimated from


def block_size(tokens: int) -> int:
    """64, or less on a grid so small that a density could not be met in blocks of 64."""
    return 64 if tokens >= 4096 else 32 if tokens >= 1024 else 16


def cluster_layout(q: Tensor, k: Tensor, grid: Grid) -> Layout:
    """Balanced clusters of q and k [tokens, heads, dim], each by where it lies and how it acts on the other."""
    block = block_size(len(q))
    # A CPU is quickest while one head's features stay in cache; a GPU wants few, large launches.
    step = 1 if q.is_cpu and len(q) >= 4096 else q.shape[1]
    orders = [
        _bisect(_placed(_responses(q[:, h : h + step], k[:, h : h + step]), grid), block).unflatten(0, (2, -1))
        for h in range(0, q.shape[1], step)
    ]
    queries, keys = torch.cat(orders, 1)
    return packed_layout(queries, keys, block)


def _responses(q: Tensor, k: Tensor) -> Tensor:
    """[queries' heads then keys', tokens, rank]: two tokens lie as far apart as their logits differ."""
    stride = len(q) // _SAMPLE | 1  # odd, so that it seldom falls in step with the grid's rows
    samples = wide(torch.cat([q[::stride], k[::stride]], 1)).transpose(0, 1)
    samples = samples - samples.mean(1, keepdim=True)
    covariance = (samples.mT @ samples).double()
    root = _cholesky(covariance.roll(q.shape[1], 0))
    maps = root @ _leading_subspace(root.mT @ covariance @ root)
    return wide(
        torch.cat([x.transpose(0, 1) @ part.to(x.dtype) for x, part in zip((q, k), maps.chunk(2), strict=True)])
    )


def _placed(points: Tensor, grid: Grid) -> Tensor:
    """Add position. In a head that looks at neighbours, it holds what the leading dimensions miss."""
    tiles = tile_layout(grid, points.device).keys[0]
    whole = tiles[: max(1, len(tiles) - 1) : len(tiles) * 64 // _SAMPLE | 1]
    spread = points[:, whole].var(2).sum(2).mean(1).sqrt()
    axes = torch.meshgrid(*(torch.arange(n, device=points.device, dtype=points.dtype) for n in grid), indexing="ij")
    tile_spread = 3.75**0.5  # of the positions in a 4x4x4 tile
    places = torch.stack(axes, 3).view(-1, 3) * (_NEARNESS / tile_spread * spread[:, None, None])
    return torch.cat([points, places], 2)


def _unit_trace(matrix: Tensor) -> Tensor:
    return matrix / matrix.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None].clamp(min=1e-30)


def _cholesky(matrix: Tensor) -> Tensor:
    ridge = 1e-6 * torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.cholesky_ex(_unit_trace(matrix) + ridge).L


def _leading_subspace(covariance: Tensor) -> Tensor:
    """Subspace iteration with Cholesky QR: torch's eigensolvers wait for the host."""
    dim = covariance.shape[-1]
    basis = torch.eye(dim, dtype=covariance.dtype, device=covariance.device).expand_as(covariance)
    if dim <= _RANK + 3:
        return basis
    basis = basis[..., :: dim // _RANK][..., :_RANK]
    for _ in range(4):
        basis = _unit_trace(covariance) @ basis
        basis = basis / basis.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)
        basis = torch.linalg.solve_triangular(_cholesky(basis.mT @ basis).mT, basis, upper=True, left=False)
    return basis


class _Level(NamedTuple):
    slots: Tensor  # [nodes, longest]: the positions that each node spans
    real: Tensor  # the same shape: false past a node's end
    source: Tensor  # the real entries, as flat indices
    target: Tensor  # and their positions


@functools.lru_cache(8)
def _levels(tokens: int, block: int, device: torch.device) -> list[_Level]:
    """The tree's shape, which no data decides: every node is halved at a block boundary."""
    levels, spans = [], [(0, tokens)]
    while spans := [(start, end) for start, end in spans if end - start > block]:
        starts, ends = torch.tensor(spans).T[:, :, None]
        slots = starts + torch.arange(int((ends - starts).max()))
        real = slots < ends
        parts = (slots.clamp(max=tokens - 1), real, real.flatten().nonzero()[:, 0], slots[real])
        levels.append(_Level(*(part.to(device) for part in parts)))
        middles = [start + -((start - end) // (2 * block)) * block for start, end in spans]
        spans = [half for (a, b), mid in zip(spans, middles, strict=True) for half in ((a, mid), (mid, b))]
    return levels


def _bisect(points: Tensor, block: int) -> Tensor:
    """An order of points [sets, tokens, rank], by halving every node of a level at once."""
    sets, tokens, rank = points.shape
    order = torch.arange(tokens, device=points.device).repeat(sets, 1)
    first = torch.arange(sets, device=points.device)[:, None, None] * tokens
    for level in _levels(tokens, block, points.device):
        members = order[:, level.slots]
        x = points.view(-1, rank).index_select(0, (members + first).flatten()).view(*members.shape, rank)
        weight = level.real.to(x.dtype)[:, :, None]
        x.mul_(weight)
        x.sub_(x.sum(2, keepdim=True) / weight.sum(1, keepdim=True)).mul_(weight)
        along = _split_coordinate(x).nan_to_num(0, 0, 0).masked_fill(~level.real, torch.inf)
        members = members.gather(2, along.argsort(dim=2, stable=True))
        order.index_copy_(1, level.target, members.flatten(1).index_select(1, level.source))
    return order


def _split_coordinate(x: Tensor) -> Tensor:
    """Each centred point's place along its node's principal direction, refined by one step of 2-means."""
    sample = x[:, :, :: max(1, x.shape[2] // 256)]
    power = _unit_trace(sample.mT @ sample)
    for _ in range(2):
        power = _unit_trace(power @ power)
    column = power.diagonal(dim1=2, dim2=3).argmax(2)[:, :, None, None].expand(-1, -1, 1, x.shape[3])
    sides = (power.gather(2, column) @ x.mT).sign()
    return (sides @ x @ x.mT)[:, :, 0]
