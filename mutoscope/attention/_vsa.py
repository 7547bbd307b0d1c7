"""VSA (Zhang et al., 2025), for checkpoints trained with it: top-k tiles, plus a gated pass over tile means."""

import functools
import math

import torch
from torch import Tensor

from mutoscope.attention._blocks import Kernels, Layout, Plan, pack, tile_slots, wide
from mutoscope.attention._fidelity import Fidelity, Probe
from mutoscope.attention._planning import computed_share, top
from mutoscope.attention._protocol import Attention, Grid, Site
from mutoscope.attention._sparse import stack, working


@functools.lru_cache(8)
def _padded_tiles(grid: Grid, device: torch.device) -> tuple[Layout, Tensor]:
    """Tiles as they were in training, each a block of its own, and the tile of each token."""
    slots = tile_slots(grid)
    slots = slots.gather(1, (slots < 0).to(torch.uint8).argsort(dim=1, stable=True))
    real = slots >= 0
    tile_of = real.nonzero()[:, 0][slots[real].argsort()]
    order = slots.clamp(min=0).int()[None]
    layout = (order, order, real.sum(1, dtype=torch.int32), (~real).flatten().nonzero()[:, 0])
    return Layout(*(part.to(device) for part in layout)), tile_of.to(device)


class Vsa:
    """Without `kernels`, every tile is kept."""

    def __init__(self, density: float, kernels: Kernels | None, dense: Attention, fidelity: Fidelity) -> None:
        self._density, self._kernels, self._dense, self._fidelity = density, kernels, dense, fidelity

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, site: Site) -> Tensor:
        if site.gate is None:
            raise ValueError("VSA needs the checkpoint's gate")
        outputs = [self._one(*item, site) for item in zip(working(q), working(k), working(v), site.gate, strict=True)]
        return stack(outputs).to(q.dtype)

    def _one(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, site: Site) -> Tensor:
        layout, tile_of = _padded_tiles(site.grid, q.device)
        blocks = pack(q, k, v, layout)
        scores = wide(blocks.q_mean) @ wide(blocks.k_mean).mT * blocks.scale
        coarse = scores.softmax(2) @ wide(blocks.v_mean)
        if self._kernels is None:
            fine = self._dense(q[None], k[None], v[None], site)[0]
        else:
            keep = top(scores, math.ceil(round(self._density * scores.shape[2], 6)) or 1)
            slope = coarse.new_zeros(len(coarse), q.shape[2], q.shape[2])
            nothing_else = Plan(keep, torch.full_like(scores, -torch.inf), slope, torch.zeros_like(coarse))
            fine = self._kernels.attend(blocks, nothing_else)
            errors = Probe(q, k, v, f"report {site.step} {site.layer}").errors(fine)
            self._fidelity.add(site.layer, computed_share(blocks, keep), errors)
        return torch.addcmul(fine, gate, coarse.to(q.dtype).transpose(0, 1)[tile_of])
