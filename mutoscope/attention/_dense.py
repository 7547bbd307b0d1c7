"""Exact attention."""

import torch.nn.functional as F
from torch import Tensor

from mutoscope.attention._seam import Site


def dense_attention(q: Tensor, k: Tensor, v: Tensor, site: Site | None = None, *, bias: Tensor | None = None) -> Tensor:
    """torch's fused attention on [batch, tokens, heads, dim]."""
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias).transpose(1, 2)
