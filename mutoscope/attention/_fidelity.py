"""Measure what sparse attention loses, on a few rows computed exactly."""

import random
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from mutoscope.attention._blocks import wide
from mutoscope.attention._dense import dense_attention

PROBE_ROWS = 64


class Probe:
    """Exact outputs for rows spread evenly over q, k and v [tokens, heads, dim], from a start that `seed` picks."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, seed: str, count: int = PROBE_ROWS) -> None:
        tokens, count = len(q), min(count, len(q))
        index = torch.arange(count, dtype=torch.float64, device=q.device)
        # The golden ratio's multiples place each row in its stretch, out of step with any grid.
        within = (index * 0.6180339887498949 + random.Random(seed).random()).frac()
        self._rows = ((index + within) * (tokens / count)).long().clamp(max=tokens - 1)
        self._exact = wide(dense_attention(q[self._rows][None], k[None], v[None])[0])

    def errors(self, out: Tensor) -> Tensor:
        """[heads]: |out - exact| / |exact|."""
        return (out[self._rows] - self._exact).norm(dim=(0, 2)) / self._exact.norm(dim=(0, 2)).clamp(min=1e-30)


class Fidelity:
    """Running sums. They stay on the device until `report`."""

    def __init__(self) -> None:
        self.dense_calls = 0
        self._calls: dict[int, int] = defaultdict(int)
        self._sums: dict[int, Any] = defaultdict(float)

    def add(self, layer: int, densities: Tensor, errors: Tensor) -> None:
        self._calls[layer] += 1
        self._sums[layer] = self._sums[layer] + torch.stack([densities.mean().float(), errors.mean().float()])

    def report(self) -> dict[str, Any] | None:
        calls = sum(self._calls.values())
        if not calls:
            return None
        density, error = (torch.stack(list(self._sums.values())).sum(0) / calls).tolist()
        by_layer = {layer: float(sums[1]) / self._calls[layer] for layer, sums in self._sums.items()}
        worst = max(by_layer, key=by_layer.__getitem__)
        return {
            "density": density,
            "density_with_warm_up": (density * calls + self.dense_calls) / (calls + self.dense_calls),
            "attention_error_mean": error,
            "attention_error_worst_layer": by_layer[worst],
            "worst_layer": worst,
            "sparse_calls": calls,
            "dense_calls": self.dense_calls,
        }
