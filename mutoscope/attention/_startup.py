"""Pick kernels that work on a device, or fall back."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch

from mutoscope.attention import _native
from mutoscope.attention._blocks import Kernels
from mutoscope.attention._check import error_limit, kernel_error, passes
from mutoscope.attention._devices import kernels_for

log = logging.getLogger(__name__)


def checked_kernels(device: torch.device, dtype: torch.dtype, dim: int) -> Kernels | None:
    """The quickest configuration that matches the reference on this device, or None, with a warning."""
    if device.type == "cpu":
        return kernels_for(device)
    try:
        from mutoscope.attention._triton import Triton
    except ImportError as error:
        log.warning("Attention will be dense: Triton cannot be imported (%s).", error)
        return None
    candidates = Triton.candidates(torch.cuda.get_device_capability(device))
    if dtype.itemsize != 2 or dim != 128:  # the choice on disk is for Wan's heads in 16 bits
        return first_working(candidates, device, dtype, dim)
    return quickest_working(candidates, torch.cuda.get_device_name(device), device, dtype, dim)


def first_working(candidates: Sequence[Kernels], device: torch.device, dtype: torch.dtype, dim: int) -> Kernels | None:
    for kernels in candidates:
        if passes(kernels, device, dtype, dim):
            return kernels
    _warn_of_none(device)
    return None


def quickest_working(
    candidates: Sequence[Any], gpu: str, device: torch.device, dtype: torch.dtype, dim: int
) -> Kernels | None:
    """A choice from the disk is checked like any other."""
    from mutoscope.attention import _tuning

    stored = _tuning.remembered(gpu)
    if stored and stored in candidates and passes(stored, device, dtype, dim):
        return stored
    log.info("Compiling and timing the sparse kernels for %s. This happens once.", gpu)
    working = [kernels for kernels in candidates if passes(kernels, device, dtype, dim)]
    if not working:
        _warn_of_none(device)
        return None
    try:
        best = _tuning.fastest(working, device, dtype)
    except Exception as failure:  # such as too little free memory
        log.warning("The sparse kernels could not be timed: %s", failure)
        return working[0]
    _tuning.remember(gpu, best)
    return best


def _warn_of_none(device: torch.device) -> None:
    log.warning("Attention will be dense: no sparse kernel passed its check on %s.", device)


@functools.cache
def int8_works(kernels: Kernels, device: torch.device, dtype: torch.dtype, dim: int) -> bool:
    """Checked when it is first asked for, so that its failure costs nobody else their sparse attention."""
    return device.type == "cpu" or passes(kernels, device, dtype, dim, int8=True)


def describe_kernels(device: torch.device, dtype: torch.dtype) -> tuple[bool, dict[str, str]]:
    """For `doctor`: whether the sparse kernels pass their check here, and what to say, by label."""
    try:
        kernels = kernels_for(device)
        error = kernel_error(kernels, device, dtype)
    except Exception as failure:  # a compiler or driver can raise anything
        return False, {"sparse kernel": f"FAILED: {failure}"}
    passed = error <= error_limit(dtype)
    lines = {"sparse kernel": f"{'ok' if passed else 'FAILED'}: {error:.1e} from the reference in {dtype}"}
    if device.type != "cpu":
        lines["configuration"] = str(kernels)
        lines["8-bit product"] = "ok" if int8_works(kernels, device, dtype, 128) else "FAILED, so it will not be used"
    elif _native.library(64):
        lines["C compiler"] = "builds the fused kernel"
    else:
        lines["C compiler"] = "none that works, so sparse is slower"
    return passed, lines
