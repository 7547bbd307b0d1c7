"""Which kernels a device gets."""

import torch

from mutoscope.attention import _native
from mutoscope.attention._blocks import Kernels

_HOPPER = (9, 0)


def kernels_for(device: torch.device) -> Kernels:
    """On a GPU, the configuration that it was found to prefer, or else its generation's.

    Meta tensors take an H100's path, so that it can be counted.
    """
    if device.type == "cpu":
        return _native
    if device.type not in ("cuda", "meta"):
        raise ValueError(f"sparse attention runs on a CPU or a CUDA GPU, not on {device}")
    from mutoscope.attention._triton import Triton
    from mutoscope.attention._tuning import remembered

    if device.type == "meta":
        return Triton.pinned(_HOPPER)
    candidates = Triton.candidates(torch.cuda.get_device_capability(device))
    stored = remembered(torch.cuda.get_device_name(device))
    return stored if stored and stored in candidates else candidates[0]
