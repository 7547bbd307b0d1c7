"""A GPU times a few configurations of the main kernel once, and the winner is kept on disk."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import triton

from mutoscope.attention._blocks import Blocks, Kernels, Plan
from mutoscope.attention._cache import cache_folder
from mutoscope.attention._layouts import packed_layout
from mutoscope.attention._planning import anchored_plan
from mutoscope.attention._triton import Triton

_TOKENS = 32760
_HEADS = 4
_SHARED = 0.625  # so that neighbouring query blocks have two thirds of their kept blocks in common, as in V-JEPA 2


def _path(gpu: str) -> Path:
    """Another GPU, Triton or kernel is timed anew. Hosts may share a home folder."""
    source = (Path(__file__).with_name("_kernels") / "attention.py").read_bytes()
    key = hashlib.sha256(f"{gpu} {triton.__version__} ".encode() + source).hexdigest()
    return cache_folder() / f"kernel-{key[:24]}.json"


@functools.cache
def remembered(gpu: str) -> Triton | None:
    try:
        return Triton(**json.loads(_path(gpu).read_text()))
    except (OSError, ValueError, TypeError):
        return None


def remember(gpu: str, kernels: Triton) -> None:
    """If the folder cannot be written, the next start times them again."""
    path = _path(gpu)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(dataclasses.asdict(kernels)))
        partial.replace(path)
    remembered.cache_clear()


def fastest(candidates: Sequence[Triton], device: torch.device, dtype: torch.dtype) -> Triton:
    blocks, plan = _workload(candidates[0], device, dtype)
    return min(candidates, key=lambda kernels: _seconds(kernels, blocks, plan))


def _workload(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> tuple[Blocks, Plan]:
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, _TOKENS, _HEADS, 128, generator=generator, device=device, dtype=dtype)
    order = torch.arange(_TOKENS, device=device)[None]
    blocks = kernels.pack(q, k, v, packed_layout(order, order, 64))
    count = len(blocks.sizes)
    own, common, coin = torch.rand(3, _HEADS, count, count, generator=generator, device=device)
    in_pairs = torch.arange(count, device=device) // 2
    keep = torch.where(coin[:, in_pairs] < _SHARED, common[:, in_pairs], own) < 0.125
    return blocks, anchored_plan(blocks, keep, kernels)


def _seconds(kernels: Kernels, blocks: Blocks, plan: Plan) -> float:
    """The best of a few rounds, of which the first compiles."""
    rounds = []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(5):
            out = kernels.attend(blocks, plan)
        out[0, 0, 0].item()
        rounds.append(time.perf_counter() - began)
    return min(rounds)
