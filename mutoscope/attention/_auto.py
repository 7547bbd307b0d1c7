"""Where sparse attention pays."""

import functools
import time
from collections.abc import Callable

import torch

from mutoscope.attention import _native
from mutoscope.attention._blocks import Kernels
from mutoscope.attention._policy import SparsePolicy
from mutoscope.attention._protocol import Attention, Site
from mutoscope.attention._reuse import REUSE

# On a CPU these cost at most about as much as attending to so many keys.
_EACH_CALL = 1200
_EACH_PLAN = 1800
_MARGIN = 1.15  # by which sparse must win a race


@functools.lru_cache(64)
def sparse_pays(
    shape: tuple[int, int, int],
    density: float,
    device: torch.device,
    dtype: torch.dtype,
    kernels: Kernels,
    dense: Attention,
    calls: int = REUSE,
    branches: int = 1,
) -> bool:
    """For [tokens, heads, dim], where a plan serves `calls` calls of so many guidance branches.

    A CPU follows a cautious rule. A GPU must also win a race, once for each such case.
    """
    cost = 1.5 * density + (_EACH_CALL + _EACH_PLAN * branches / calls) / shape[0]
    if cost > 0.8:
        return False
    if device.type != "cpu":
        return race(shape, density, device, dtype, kernels, dense, calls, branches) > _MARGIN
    if dtype != torch.float32:
        return False  # some CPUs have bf16 units that only the dense kernel uses
    # Without the C kernel, sparse costs double.
    return 2 * cost < 0.9 or _native.library(64) is not None


def race(
    shape: tuple[int, int, int],
    density: float,
    device: torch.device,
    dtype: torch.dtype,
    kernels: Kernels,
    dense: Attention,
    calls: int = REUSE,
    branches: int = 1,
) -> float:
    """Dense time over sparse time, through the life of one plan."""
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, 1, *shape, generator=generator, device=device, dtype=dtype)
    grid = (1, 1, shape[0])
    sites = [Site(grid, step=call // branches, branch=(0, call % branches)) for call in range(calls)]

    def seconds(make: Callable[[], Attention]) -> float:
        make()(q, k, v, sites[0]).sum().item()  # compiles
        attention = make()
        began = time.perf_counter()
        for site in sites:
            out = attention(q, k, v, site)
        out.sum().item()
        return time.perf_counter() - began

    return seconds(lambda: dense) / seconds(lambda: SparsePolicy(0, 1, density, kernels=kernels))
