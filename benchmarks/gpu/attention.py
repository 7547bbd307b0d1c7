"""Check, tune and time the Triton kernels on a GPU. Needs only torch and Triton: `python -m benchmarks.gpu`."""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from benchmarks import peers
from benchmarks.measure import Work, describe, interleaved
from mutoscope.attention._blocks import Kernels, pack
from mutoscope.attention._choice import error_limit, kernel_error
from mutoscope.attention._clusters import cluster_layout
from mutoscope.attention._planning import anchored_plan, computed_share, expected_errors, select
from mutoscope.attention._policy import REUSE
from mutoscope.attention._protocol import Grid
from mutoscope.attention._sparse import route

DENSITY = 0.125
SHAPES = (((21, 30, 52), 12), ((21, 45, 80), 40))  # Wan 1.3B at 480p, and 14B at 720p


def checked(
    candidates: Mapping[str, Kernels], device: torch.device, dtype: torch.dtype, deadline: float
) -> dict[str, Kernels]:
    """Those that match the reference. The first is tried even when time is up."""
    passed: dict[str, Kernels] = {}
    for index, (name, kernels) in enumerate(candidates.items()):
        if index and time.monotonic() > deadline:
            print(f"{name:34} skipped: out of time")
            continue
        try:
            error = max(kernel_error(kernels, device, dtype, tokens=tokens) for tokens in (630, 2200))
        except Exception as failure:  # such as too little shared memory
            print(f"{name:34} FAILED: {str(failure)[:100]}")
            continue
        print(f"{name:34} {'ok' if error <= error_limit(dtype) else 'FAILED'}: {error:.1e} from the reference")
        if error <= error_limit(dtype):
            passed[name] = kernels
    return passed


def available(makers: Mapping[str, Callable[[], Work]]) -> dict[str, Work]:
    found = {}
    for name, make in makers.items():
        try:
            work = make()
            work()
            found[name] = work
        except Exception as failure:  # each back end has its own way of being absent
            print(f"{name:34} not available: {str(failure).partition(chr(10))[0][:80]}")
    return found


def _xformers(qkv: Tensor) -> Work:
    from xformers.ops import memory_efficient_attention

    return partial(memory_efficient_attention, *qkv)


def race(grid: Grid, heads: int, passed: Mapping[str, Kernels], device: torch.device, rounds: int, flex: bool) -> None:
    qkv = peers.inputs(grid, heads, 128, device)
    q, k, v = qkv[:, 0]
    flops, first = 4 * math.prod(grid) ** 2 * heads * 128, next(iter(passed.values()))
    print(f"\n{math.prod(grid)} tokens, {heads} heads")
    dense = available(
        {
            "flash": partial(peers.torch_dense, qkv, SDPBackend.FLASH_ATTENTION),
            "cuDNN": partial(peers.torch_dense, qkv, SDPBackend.CUDNN_ATTENTION),
            "xformers": partial(_xformers, qkv),
        }
    )
    layout = cluster_layout(q, k, grid)
    blocks = pack(q, k, v, layout)
    masses = first.log_masses(blocks)
    plan = anchored_plan(blocks, masses, select(blocks, expected_errors(blocks, masses, first), DENSITY), first)
    share = float(computed_share(blocks, plan.keep).mean())
    sweep = {f"kernel, {name}": partial(kernels.attend, blocks, plan) for name, kernels in passed.items()}
    swept = interleaved(sweep, rounds, device)
    best = passed[min(swept, key=swept.__getitem__).removeprefix("kernel, ")]

    whole: dict[str, Work] = {
        "whole, cold": lambda: route(q, k, v, grid, DENSITY, best).attend(),
        "whole, in a run": peers.in_a_run(qkv, grid, DENSITY, best),
    }
    stages: dict[str, Work] = {
        "  ordering": partial(cluster_layout, q, k, grid),
        "  packing": partial(pack, q, k, v, layout),
        "  block masses": partial(best.log_masses, blocks),
        "  selection": lambda: select(blocks, expected_errors(blocks, masses, best), DENSITY),
        "  anchoring": partial(anchored_plan, blocks, masses, plan.keep, best),
    }
    sparse_peers = available({"FlexAttention": partial(peers.flex, qkv, DENSITY)} if flex else {})
    times = swept | interleaved(dense | sparse_peers | whole | stages, rounds, device)
    times["whole, in a run"] /= REUSE
    fastest = min(times[name] for name in dense)
    for name, taken in times.items():
        # Only pairs that are computed exactly count as work.
        rate = f"{flops * (1 if name in dense else share) / taken / 1e12:8.2f} TFLOP/s {fastest / taken:6.2f}x dense"
        print(f"{name:42} {taken * 1000:9.2f} ms {'' if name in stages else rate}")


def run(
    candidates: Mapping[str, Kernels],
    shapes: Sequence[tuple[Grid, int]],
    device: torch.device,
    rounds: int = 5,
    budget: float = 420,
    flex: bool = True,
) -> bool:
    """Whether the first candidate, the one that the product uses, is right."""
    began = time.monotonic()
    print(describe(device))
    passed = checked(candidates, device, peers.inputs((1, 1, 1), 1, 1, device).dtype, began + budget / 3)
    for grid, heads in shapes if passed else ():
        if time.monotonic() > began + 0.7 * budget:
            print(f"\n{grid} skipped: out of time")
            continue
        try:
            race(grid, heads, passed, device, rounds, flex)
        except torch.OutOfMemoryError:
            print(f"{grid} skipped: out of memory")
    return next(iter(candidates)) in passed


def configurations(capability: tuple[int, int]) -> dict[str, Kernels]:
    from mutoscope.attention._triton import Triton

    pinned = Triton.pinned(capability)
    sweep = itertools.product((4, 8), (2, 3, 4), (True, False) if capability >= (9, 0) else (False,))
    return {
        f"{c.warps} warps, {c.stages} stages{', TMA' * c.descriptors}{' (pinned)' * (c == pinned)}": c
        for c in (pinned, *itertools.starmap(Triton, sweep))
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA GPU. On a CPU, run `python -m benchmarks.attention`.")
    with torch.no_grad():
        sys.exit(not run(configurations(torch.cuda.get_device_capability()), SHAPES, torch.device("cuda")))
