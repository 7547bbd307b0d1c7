"""Whether the sparse kernels work on a device, and where they pay."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import torch

from mutoscope.attention import _native, _reference
from mutoscope.attention._blocks import Blocks, Kernels, pack, packed_layout
from mutoscope.attention._planning import anchored_plan, expected_errors, select
from mutoscope.attention._policy import REUSE, SparsePolicy
from mutoscope.attention._protocol import Attention, Site
from mutoscope.attention._sparse import kernels_for, working

log = logging.getLogger(__name__)
_LIMITS = {torch.bfloat16: 2e-2, torch.float16: 4e-3}
_PLANNING = 3000  # on a CPU, planning costs at most about as much as attending to this many keys


def error_limit(dtype: torch.dtype) -> float:
    return _LIMITS.get(dtype, 1e-4)


def kernel_error(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, dim: int = 128, tokens: int = 630
) -> float:
    """The relative distance from the reference, through all four passes, with uneven budgets and a ragged block."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = working(torch.randn(3, tokens, 2, dim, generator=generator).to(device, dtype))
    order = torch.randperm(tokens, generator=generator).to(device)[None]
    blocks = pack(2 * q, k, v, packed_layout(order, order.flip(1), 64))
    exact = Blocks._make([*(x.double() for x in blocks[:6]), *blocks[6:]])
    keep = select(exact, expected_errors(exact, _reference.log_masses(exact), _reference), 0.3)

    def results(these: Kernels, on: Blocks) -> tuple[torch.Tensor, torch.Tensor]:
        masses = these.log_masses(on)
        return these.attend(on, anchored_plan(on, masses, keep, these)), these.shares(on, masses)

    pairs = zip(results(kernels, blocks), results(_reference, exact), strict=True)
    return float(torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max())


def checked_kernels(device: torch.device, dtype: torch.dtype, dim: int) -> Kernels | None:
    """The first configuration that matches the reference on this GPU, or None, with a warning."""
    if device.type == "cpu":
        return kernels_for(device)
    try:
        pinned: Any = kernels_for(device)
    except ImportError as error:
        log.warning("Attention will be dense: Triton cannot be imported (%s).", error)
        return None
    candidates = dict.fromkeys([pinned, dataclasses.replace(pinned, descriptors=False)])
    return first_working(list(candidates), device, dtype, dim)


def describe_kernels(device: torch.device, dtype: torch.dtype) -> tuple[bool, dict[str, str]]:
    """For `doctor`: whether the sparse kernels pass their check here, and what to say, by label."""
    try:
        error = kernel_error(kernels_for(device), device, dtype)
    except Exception as failure:  # a compiler or driver can raise anything
        return False, {"sparse kernel": f"FAILED: {failure}"}
    lines = {}
    if device.type == "cpu":
        built = _native.library(64) is not None
        lines["C compiler"] = "builds the fused kernel" if built else "none that works, so sparse is slower"
    passed = error <= error_limit(dtype)
    lines["sparse kernel"] = f"{'ok' if passed else 'FAILED'}: {error:.1e} from the reference in {dtype}"
    return passed, lines


def first_working(candidates: list[Kernels], device: torch.device, dtype: torch.dtype, dim: int) -> Kernels | None:
    for kernels in candidates:
        try:
            error = kernel_error(kernels, device, dtype, dim)
            if error <= error_limit(dtype):
                return kernels
            log.warning("The sparse kernel %s is %.2g away from its reference.", kernels, error)
        except Exception as failure:  # a compiler or driver can raise anything
            log.warning("The sparse kernel %s failed: %s", kernels, failure)
    log.warning("Attention will be dense: no sparse kernel passed its check on %s.", device)
    return None


@functools.lru_cache(64)
def sparse_pays(
    shape: tuple[int, int, int],
    density: float,
    device: torch.device,
    dtype: torch.dtype,
    kernels: Kernels,
    dense: Attention,
) -> bool:
    """For [tokens, heads, dim]. A CPU follows a cautious rule; a GPU must also win a race, once for each shape."""
    if (cost := 1.5 * density + _PLANNING / shape[0]) > 0.8:
        return False
    if device.type == "cpu":
        # Some CPUs have bf16 units that only the dense kernel uses. Without the C kernel, sparse costs double.
        return dtype == torch.float32 and (2 * cost < 0.9 or _native.library(64) is not None)
    return race(shape, density, device, dtype, kernels, dense) > 1.15


def race(
    shape: tuple[int, int, int],
    density: float,
    device: torch.device,
    dtype: torch.dtype,
    kernels: Kernels,
    dense: Attention,
) -> float:
    """Dense time over sparse time, through one life of a token order."""
    q, k, v = torch.randn(3, 1, *shape, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
    sites = [Site((1, 1, shape[0]), step=step) for step in range(REUSE)]

    def run(make: Callable[[], Attention]) -> float:
        make()(q, k, v, sites[0]).sum().item()  # compiles
        attention, began = make(), time.perf_counter()
        for site in sites:
            out = attention(q, k, v, site)
        out.sum().item()
        return time.perf_counter() - began

    return run(lambda: dense) / run(lambda: SparsePolicy(0, 1, density, kernels=kernels))
