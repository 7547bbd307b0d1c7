"""Launch the GPU kernels."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mutoscope.attention import _triton_kernels as kernels
from mutoscope.attention._blocks import Blocks, Plan

SPAN = 32  # key blocks to a program in the anchor passes, which have too few query tiles to fill a GPU


@dataclass(frozen=True)
class Triton:
    """The kernels in one configuration. It is pinned, because autotuning at each new length would stall a server."""

    warps: int = 4
    stages: int = 2
    descriptors: bool = False

    @staticmethod
    def pinned(capability: tuple[int, int]) -> "Triton":
        return Triton(descriptors=capability[0] in (9, 10))

    def log_masses(self, blocks: Blocks) -> Tensor:
        heads, count = blocks.k.shape[:2]
        table = blocks.q.new_empty(heads, count, count, dtype=torch.float32)
        self._anchors(blocks, table, table, values=False)
        return table.mT.contiguous()

    def shares(self, blocks: Blocks, bias: Tensor) -> Tensor:
        heads, count, block, _ = blocks.q.shape
        spare, bias = -count % block, bias.contiguous()
        out = torch.empty_like(bias)
        with torch.cuda.device_of(out):
            kernels.shares[count, heads](
                self._matrix(blocks.q, block), self._matrix(blocks.k_mean, block, spare), blocks.sizes, bias, out,
                blocks.scale, count, count + spare, **self._options(blocks),
            )  # fmt: skip
        return out

    def weighted_values(self, blocks: Blocks, shift: Tensor) -> Tensor:
        heads, count, _, dim = blocks.k.shape
        sums = shift.new_empty(heads, triton.cdiv(count, SPAN), count, _width(dim))
        self._anchors(blocks, shift.mT.contiguous(), sums, values=True)
        return sums.sum(1)[..., :dim]

    def attend(self, blocks: Blocks, plan: Plan) -> Tensor:
        heads, count, block, dim = blocks.q.shape
        spare = -count % block
        counts = plan.keep.sum(2, dtype=torch.int32)
        kept = (~plan.keep).to(torch.uint8).argsort(dim=2, stable=True).int()
        # Budgets are uneven, so the longest programs start first.
        schedule = counts.argsort(dim=1, descending=True).int()
        slope = _widen(plan.slope * blocks.scale, _width(dim) - dim).to(blocks.q.dtype)
        out = blocks.q.new_empty(blocks.tokens, heads, _width(dim))
        q = _widen(blocks.q)
        tokens = [self._matrix(x, block) for x in (q, blocks.k, blocks.v)]
        means = [self._matrix(x, block, spare) for x in (blocks.k_mean, blocks.v_mean)]
        with torch.cuda.device_of(out):
            kernels.attend[count, heads](
                *tokens, *means, q, blocks.sizes, blocks.rows, kept, counts, plan.bias.contiguous(), slope,
                _widen(plan.offset), schedule, out, blocks.scale, heads, count, count + spare, **self._options(blocks),
            )  # fmt: skip
        return out[..., :dim]

    def _anchors(self, blocks: Blocks, table: Tensor, out: Tensor, values: bool) -> None:
        heads, count, block, _ = blocks.k.shape
        k, v = self._matrix(blocks.k, block), self._matrix(blocks.v, block)
        with torch.cuda.device_of(out):
            kernels.anchors[triton.cdiv(count, 64), triton.cdiv(count, SPAN), heads](
                _widen(blocks.q_mean), k, v, blocks.sizes, table, out, blocks.scale, count,
                SPAN=SPAN, VALUES=values, **self._options(blocks),
            )  # fmt: skip

    def _options(self, blocks: Blocks) -> dict[str, Any]:
        # fp32 tiles are twice the size, and two stages of them do not fit a consumer card's shared memory.
        stages = 1 if blocks.q.dtype == torch.float32 else self.stages
        shape = {"BLOCK": blocks.q.shape[2], "DIM": _width(blocks.q.shape[3]), "DESCRIPTORS": self.descriptors}
        return {**shape, "num_warps": self.warps, "num_stages": stages}

    def _matrix(self, x: Tensor, block: int, spare_rows: int = 0) -> Any:
        x = _widen(x, spare_rows).flatten(0, -2)
        return TensorDescriptor.from_tensor(x, [block, x.shape[1]]) if self.descriptors else x


def _width(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


def _widen(x: Tensor, spare_rows: int = 0) -> Tensor:
    """Zero columns up to a width that Triton can tile. Wan's 128 needs none."""
    spare = _width(x.shape[-1]) - x.shape[-1]
    return (torch.nn.functional.pad(x, (0, spare, 0, spare_rows)) if spare or spare_rows else x).contiguous()
