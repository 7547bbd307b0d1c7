"""Exact attention."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mutoscope.attention._protocol import Attention, Site


def dense_attention(q: Tensor, k: Tensor, v: Tensor, site: Site | None = None, *, bias: Tensor | None = None) -> Tensor:
    """torch's fused attention on [batch, tokens, heads, dim]."""
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias).transpose(1, 2)


_TORCH = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
BACKENDS = ("auto", *_TORCH, "xformers")


def dense_backend(name: str, device: torch.device, dtype: torch.dtype) -> Attention:
    """Exact attention by one named kernel. Raises ValueError, with the reason, if that cannot run here."""
    if name not in BACKENDS:
        raise ValueError(f"must be one of {', '.join(BACKENDS)}, not {name!r}")
    if name == "auto":
        return dense_attention

    def attend(q: Tensor, k: Tensor, v: Tensor, site: Site) -> Tensor:
        if name == "xformers":
            from xformers.ops import memory_efficient_attention

            return memory_efficient_attention(q, k, v)
        with sdpa_kernel(_TORCH[name]):
            return dense_attention(q, k, v)

    x = torch.ones(1, 64, 1, 128, device=device, dtype=dtype)
    try:
        with warnings.catch_warnings(action="ignore"):
            attend(x, x, x, Site((1, 8, 8)))
    except ImportError:
        raise ValueError("xformers is not installed; pip install '.[xformers]' adds it") from None
    except (RuntimeError, NotImplementedError, ValueError):
        raise ValueError(f"{name} has no kernel for {dtype} on {device}") from None
    return attend
