"""Which attention a request gets."""

import math
from typing import Any

from mutoscope.attention._choice import sparse_pays
from mutoscope.attention._dense import dense_attention
from mutoscope.attention._fidelity import Fidelity
from mutoscope.attention._policy import SparsePolicy
from mutoscope.attention._seam import Attention
from mutoscope.pipeline.loading import Parts
from mutoscope.request import ResolvedRequest


class Attending:
    def __init__(self, parts: Parts, request: ResolvedRequest) -> None:
        self._parts, self._request = parts, request
        self._fidelity = Fidelity()
        self.mode = "sparse" if self._wants_sparse() else "dense"

    def for_clip(self) -> Attention:
        request, parts = self._request, self._parts
        if self.mode == "dense":
            return dense_attention
        return SparsePolicy(
            request.num_inference_steps,
            len(parts.experts[0].blocks),
            request.density,
            request.attention_tolerance,
            kernels=parts.kernels,
            fidelity=self._fidelity,
        )

    def report(self) -> dict[str, Any]:
        return {"attention": self.mode, "fidelity": self._fidelity.report()}

    def _wants_sparse(self) -> bool:
        request, parts = self._request, self._parts
        if request.attention == "dense" or parts.kernels is None:
            return False
        if request.attention == "sparse":
            return True
        config = parts.experts[0].config
        latent = parts.spec.latent_shape(min(request.num_frames, parts.spec.frames), request.height, request.width)
        shape = (math.prod(latent) // 4, config.num_attention_heads, config.attention_head_dim)
        return sparse_pays(shape, request.density, parts.device, parts.dtype, parts.kernels, dense_attention)
