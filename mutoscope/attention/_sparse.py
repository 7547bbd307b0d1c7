"""Sparse attention as a function."""

import math
from typing import Literal

import torch
from torch import Tensor

from mutoscope.attention import _native
from mutoscope.attention._blocks import Blocks, Kernels, Layout, pack, tile_layout, wide
from mutoscope.attention._clusters import cluster_layout
from mutoscope.attention._dense import dense_attention
from mutoscope.attention._planning import anchored_plan, expected_errors, formula_plan, select
from mutoscope.attention._protocol import Grid


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cpu":
        return _native
    if device.type != "cuda":
        raise ValueError(f"sparse attention runs on a CPU or a CUDA GPU, not on {device}")
    from mutoscope.attention._triton import Triton

    return Triton.pinned(torch.cuda.get_device_capability(device))


def working(x: Tensor) -> Tensor:
    """In the precision that its device's kernels take."""
    return wide(x) if x.is_cpu else x


class Routed:
    """One sequence [tokens, heads, dim] under the default method, with its blocks chosen."""

    def __init__(self, blocks: Blocks, density: float, kernels: Kernels) -> None:
        self.blocks, self._kernels = blocks, kernels
        self._log_masses = kernels.log_masses(blocks)
        self.errors = expected_errors(blocks, self._log_masses, kernels)
        self.keep = select(blocks, self.errors, density)

    def attend(self, heads: Tensor | None = None) -> Tensor:
        blocks, log_masses, keep = self.blocks, self._log_masses, self.keep
        if heads is not None:
            blocks, log_masses, keep = blocks.only(heads), log_masses[heads], keep[heads]
        return self._kernels.attend(blocks, anchored_plan(blocks, log_masses, keep, self._kernels))


def route(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Grid,
    density: float,
    kernels: Kernels | None = None,
    layout: Layout | None = None,
) -> Routed:
    return Routed(pack(q, k, v, layout or cluster_layout(q, k, grid)), density, kernels or kernels_for(q.device))


@torch.no_grad()
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Grid,
    density: float = 0.125,
    *,
    method: Literal["anchored", "tiles"] = "anchored",
) -> Tensor:
    """Self-attention that computes `density` of the query-key pairs exactly and estimates the rest.

    q, k, v and the result are [batch, tokens, heads, dim], in raster order over `grid` (frames, height, width).
    Apply rotary embeddings first. `method="tiles"` is PISA's formula on 4x4x4 tiles, with less planning and
    more error. For inference only: no gradient flows.
    """
    _check(q, k, v, grid, density)
    if method not in ("anchored", "tiles"):
        raise ValueError(f"method must be 'anchored' or 'tiles', not {method!r}")
    if density == 1 or not q.numel():
        return dense_attention(q, k, v)
    outputs, grid = [], (int(grid[0]), int(grid[1]), int(grid[2]))
    with torch.autocast(q.device.type, enabled=False):
        for one_q, one_k, one_v in zip(working(q), working(k), working(v), strict=True):
            if method == "anchored":
                outputs.append(route(one_q, one_k, one_v, grid, density).attend())
            else:
                blocks = pack(one_q, one_k, one_v, tile_layout(grid, q.device))
                outputs.append(kernels_for(q.device).attend(blocks, formula_plan(blocks, density)))
    return stack(outputs).to(q.dtype)


def stack(outputs: list[Tensor]) -> Tensor:
    return outputs[0][None] if len(outputs) == 1 else torch.stack(outputs)


def _check(q: Tensor, k: Tensor, v: Tensor, grid: Grid, density: float) -> None:
    if q.ndim != 4 or not q.shape == k.shape == v.shape:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v must share one shape, [batch, tokens, heads, dim]; got {shapes}")
    if not q.is_floating_point() or len({(x.dtype, x.device) for x in (q, k, v)}) > 1:
        raise ValueError("q, k and v must share one floating-point dtype and one device")
    if len(grid) != 3 or min(grid) < 1 or math.prod(grid) != q.shape[1]:
        raise ValueError(f"grid {tuple(grid)} must be (frames, height, width) of the {q.shape[1]} tokens")
    if not 0 < density <= 1:
        raise ValueError(f"density must be above 0 and at most 1, not {density}")
