"""Sparse attention for video tokens. It needs only torch, and Triton on a GPU."""

from mutoscope.attention._sparse import sparse_attention

__all__ = ["sparse_attention"]
