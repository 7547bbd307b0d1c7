"""The fused kernels for a CPU, built for this processor on first use. With no C compiler, `_cpu` does their work."""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mutoscope.attention import _cpu
from mutoscope.attention._blocks import Blocks, Plan

log = logging.getLogger(__name__)
_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ("-O2", "-ffp-contract=fast", "-fno-strict-aliasing")
_TYPES = {"rows": torch.int32, "sizes": torch.int32, "keep": torch.bool}
_TENSORS = (*Blocks._fields[:-1], *Plan._fields, "out")
_ALONE = 2**24  # multiplications of dense attention, below which threads cost more than they save


class _Work(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _TENSORS),
        *((name, ctypes.c_int64) for name in ("heads", "count", "dim", "taken")),
    )


def build(block: int, target: str = "-march=native") -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CC") or "cc"), target, *_FLAGS, f"-DBLOCK={block}"]
    run: Callable[..., Any] = functools.partial(subprocess.run, check=True, capture_output=True)
    # The macros name the compiler and the processor's features, and hosts may share a home folder.
    macros = sorted(run([*command, "-E", "-dM", _SOURCE]).stdout.splitlines())
    name = hashlib.sha256(b"\n".join([_SOURCE.read_bytes(), *macros])).hexdigest()[:24] + ".so"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mutoscope")
    try:
        return ctypes.CDLL(str(cache / name))
    except OSError:
        pass
    try:
        cache.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=cache)
    except OSError:
        folder = tempfile.TemporaryDirectory()
    with folder:
        built = Path(folder.name, name)
        run([*command, "-shared", "-fPIC", _SOURCE, "-o", built, "-lm"])
        return ctypes.CDLL(str(built.replace(cache / name) if built.is_relative_to(cache) else built))


@functools.cache
def library(block: int) -> ctypes.CDLL | None:
    try:
        return build(block)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()[:200] or error
        log.warning("Sparse attention will be slower: its CPU kernel needs a C compiler, cc or $CC (%s).", reason)
        return None


def _fused(blocks: Blocks, name: str) -> Callable[..., Tensor] | None:
    """That pass, as a function of its output's shape and its further tensors."""
    heads, count, block, dim = blocks.q.shape
    if blocks.q.dtype != torch.float32 or not blocks.q.is_cpu or block % 16 or not (built := library(block)):
        return None

    def launch(*shape: int, **more: Tensor) -> Tensor:
        given = blocks._asdict() | more | {"out": blocks.q.new_empty(shape)}
        held = {n: given[n].to(_TYPES.get(n, torch.float32)).contiguous() for n in _TENSORS if n in given}
        work = _Work(**{n: x.data_ptr() for n, x in held.items()}, heads=heads, count=count, dim=dim)

        def share(_: object) -> None:
            scratch = held["q"].new_empty(3 * dim + max(block, count), block)
            getattr(built, name)(ctypes.byref(work), ctypes.c_void_p(scratch.data_ptr()))

        threads = torch.get_num_threads() if blocks.tokens**2 * heads * dim > _ALONE else 1
        with ThreadPoolExecutor(threads) as pool:
            list((pool.map if threads > 1 else map)(share, range(threads)))
        return held["out"]

    return launch


def log_masses(blocks: Blocks) -> Tensor:
    (heads, count), launch = blocks.k.shape[:2], _fused(blocks, "log_masses")
    return launch(heads, count, count) if launch else _cpu.log_masses(blocks)


def shares(blocks: Blocks, bias: Tensor) -> Tensor:
    launch = _fused(blocks, "shares")
    return launch(*bias.shape, bias=bias) if launch else _cpu.shares(blocks, bias)


def weighted_values(blocks: Blocks, shift: Tensor) -> Tensor:
    launch = _fused(blocks, "weighted_values")
    return launch(*blocks.v_mean.shape, bias=shift) if launch else _cpu.weighted_values(blocks, shift)


def attend(blocks: Blocks, plan: Plan) -> Tensor:
    (heads, _, dim), launch = blocks.v_mean.shape, _fused(blocks, "attend")
    return launch(blocks.tokens, heads, dim, **plan._asdict()) if launch else _cpu.attend(blocks, plan)
