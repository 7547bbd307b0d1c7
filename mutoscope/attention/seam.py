"""What the rest of Mutoscope may use of this package. None of it is public."""

from mutoscope.attention._blocks import Kernels
from mutoscope.attention._choice import checked_kernels, error_limit, kernel_error, sparse_pays
from mutoscope.attention._dense import BACKENDS, dense_attention, dense_backend
from mutoscope.attention._fidelity import Fidelity
from mutoscope.attention._native import library
from mutoscope.attention._policy import SparsePolicy
from mutoscope.attention._protocol import Attention, Grid, Site
from mutoscope.attention._sparse import kernels_for
from mutoscope.attention._vsa import Vsa

__all__ = [
    "BACKENDS",
    "Attention",
    "Fidelity",
    "Grid",
    "Kernels",
    "Site",
    "SparsePolicy",
    "Vsa",
    "checked_kernels",
    "dense_attention",
    "dense_backend",
    "error_limit",
    "kernel_error",
    "kernels_for",
    "library",
    "sparse_pays",
]
