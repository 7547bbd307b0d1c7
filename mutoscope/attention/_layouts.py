"""Orders of tokens, cut into blocks."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from mutoscope.attention._blocks import Layout
from mutoscope.attention._protocol import Grid


def packed_layout(queries: Tensor, keys: Tensor, block: int) -> Layout:
    """Cut two orders [heads or 1, tokens] into runs of `block`. Only the last run is ragged."""
    sizes, padding = _runs(queries.shape[1], block, queries.device)

    def cut(order: Tensor) -> Tensor:
        return F.pad(order.int(), (0, len(padding))).unflatten(1, (-1, block))

    return Layout(cut(queries), cut(keys), sizes, padding)


@functools.lru_cache(8)
def _runs(tokens: int, block: int, device: torch.device) -> tuple[Tensor, Tensor]:
    starts = torch.arange(0, tokens, block, dtype=torch.int32)
    sizes = (tokens - starts).clamp(max=block)
    padding = torch.arange(tokens, len(starts) * block)
    return sizes.to(device), padding.to(device)


def tile_slots(grid: Grid) -> Tensor:
    """[tiles, 64]: the tokens of each 4x4x4 tile, and -1 where the tile overhangs the grid."""
    t, h, w = grid
    index = F.pad(torch.arange(t * h * w).view(grid), (0, -w % 4, 0, -h % 4, 0, -t % 4), value=-1)
    return index.unfold(0, 4, 4).unfold(1, 4, 4).unfold(2, 4, 4).reshape(-1, 64)


@functools.lru_cache(8)
def tile_layout(grid: Grid, device: torch.device) -> Layout:
    """Tiles with no padding between them. Whole ones come first, so that the edges' do not shift them off a block."""
    slots = tile_slots(grid)
    slots = slots[(slots < 0).sum(1).argsort(stable=True)]
    order = slots[slots >= 0][None].to(device)
    return packed_layout(order, order, 64)
