"""Sparse attention over a denoising run: dense warm-up, reused token orders, and a measured error."""

from collections.abc import Hashable

import torch
from torch import Tensor

from mutoscope.attention._blocks import Kernels, Layout
from mutoscope.attention._clusters import cluster_layout
from mutoscope.attention._dense import dense_attention
from mutoscope.attention._fidelity import PROBE_ROWS, Fidelity, Probe
from mutoscope.attention._planning import computed_share, top
from mutoscope.attention._protocol import Attention, Site
from mutoscope.attention._sparse import Routed, route, stack, working

WARM_UP = 0.2  # the share of the steps that stays dense: they settle the composition
REUSE = 5  # steps that a token order serves


class SparsePolicy:
    """Make a new one for each clip, so that nothing carries over from one request to the next."""

    def __init__(
        self,
        steps: int,
        layers: int,
        density: float,
        tolerance: float | None = None,
        *,
        kernels: Kernels | None = None,
        dense: Attention = dense_attention,
        fidelity: Fidelity | None = None,
    ) -> None:
        self.fidelity = fidelity or Fidelity()
        self._dense_steps, self._dense_layers = round(WARM_UP * steps), min(1, layers - 1)
        self._density, self._tolerance, self._kernels, self._dense = density, tolerance, kernels, dense
        self._layouts: dict[Hashable, tuple[int, Layout]] = {}
        self._step = 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, site: Site) -> Tensor:
        if site.step < self._dense_steps or site.layer < self._dense_layers:
            self.fidelity.dense_calls += 1
            return self._dense(q, k, v, site)
        if site.step != self._step:
            self._step = site.step
            self._layouts = {key: held for key, held in self._layouts.items() if site.step - held[0] < REUSE}
        items = enumerate(zip(working(q), working(k), working(v), strict=True))
        return stack([self._sparse(one_q, one_k, one_v, site, item) for item, (one_q, one_k, one_v) in items]).to(
            q.dtype
        )

    def _sparse(self, q: Tensor, k: Tensor, v: Tensor, site: Site, item: int) -> Tensor:
        key = (site.branch, site.layer, item)
        if key not in self._layouts:
            self._layouts[key] = site.step, cluster_layout(q, k, site.grid)
        routed = route(q, k, v, site.grid, self._density, self._kernels, self._layouts[key][1])
        out = routed.attend()
        if self._tolerance is not None:
            _meet(self._tolerance, routed, out, Probe(q, k, v, f"steer {site.step} {site.layer}", 2 * PROBE_ROWS))
        # Other rows than those that steered, or the figure would flatter.
        errors = Probe(q, k, v, f"report {site.step} {site.layer}").errors(out)
        self.fidelity.add(site.layer, computed_share(routed.blocks, routed.keep), errors)
        return out


def _meet(tolerance: float, routed: Routed, out: Tensor, probe: Probe) -> None:
    """Double the budget of each head that is too far off, until none is. Unlike the rest, this waits for the device."""
    pairs = routed.keep[0].numel()
    while True:
        counts = routed.keep.sum((1, 2))
        heads = torch.nonzero((probe.errors(out) > tolerance) & (counts < pairs))[:, 0]
        if not len(heads):
            return
        for head in heads.tolist():
            count = min(pairs, max(2 * int(counts[head]), pairs // 16, 1))
            routed.keep[head] = top(routed.errors[head].flatten(), count).view_as(routed.keep[head])
        out[:, heads] = routed.attend(heads)
