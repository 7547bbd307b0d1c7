"""Which attention a request gets."""

from typing import Any

from mutoscope.attention.seam import Attention, Fidelity, SparsePolicy, Vsa, sparse_pays
from mutoscope.pipeline.parts import Parts
from mutoscope.request import ResolvedRequest


class AttentionMode:
    def __init__(self, parts: Parts, request: ResolvedRequest) -> None:
        self._parts, self._request = parts, request
        self._fidelity = Fidelity()
        self.mode = "sparse" if self._wants_sparse() else "dense"
        self.warnings: list[str] = []
        if self.mode == "dense" and request.density != parts.spec.density:
            self.warnings.append(f"density {request.density:g} was not used: attention was dense.")

    def for_clip(self) -> Attention:
        request, parts = self._request, self._parts
        if parts.gated:
            return Vsa(request.density, parts.kernels if self.mode == "sparse" else None, parts.dense, self._fidelity)
        if self.mode == "dense":
            return parts.dense
        return SparsePolicy(
            request.num_inference_steps,
            len(parts.experts[0].blocks),
            request.density,
            request.attention_tolerance,
            kernels=parts.kernels,
            dense=parts.dense,
            fidelity=self._fidelity,
        )

    def report(self) -> dict[str, Any]:
        return {"attention": self.mode, "fidelity": self._fidelity.report()}

    def _wants_sparse(self) -> bool:
        request, parts = self._request, self._parts
        if request.attention == "dense" or parts.kernels is None:
            return False
        if request.attention == "sparse" or parts.gated:
            return True
        dims = parts.spec.dims
        shape = (parts.spec.tokens(request.num_frames, request.height, request.width), dims.heads, dims.head_size)
        return sparse_pays(shape, request.density, parts.device, parts.dtype, parts.kernels, parts.dense)
