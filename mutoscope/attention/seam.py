"""What the rest of Mutoscope may use of this package. None of it is public."""

from mutoscope.attention._blocks import Kernels
from mutoscope.attention._choice import checked_kernels, describe_kernels, error_limit, kernel_error, sparse_pays
from mutoscope.attention._dense import BACKENDS, dense_attention, dense_backend
from mutoscope.attention._fidelity import Fidelity
from mutoscope.attention._native import library
from mutoscope.attention._policy import SparsePolicy
from mutoscope.attention._protocol import Attention, Grid, Site
from mutoscope.attention._sparse import kernels_for
from mutoscope.attention._vsa import Vsa
from mutoscope.attention._work import Work, does

__all__ = [
    "BACKENDS",
    "Attention",
    "Fidelity",
    "Grid",
    "Kernels",
    "Site",
    "SparsePolicy",
    "Vsa",
    "Work",
    "checked_kernels",
    "dense_attention",
    "dense_backend",
    "describe_kernels",
    "does",
    "error_limit",
    "kernel_error",
    "kernels_for",
    "library",
    "sparse_pays",
]
