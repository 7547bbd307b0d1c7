"""The kernels' definition, written plainly. It builds whole attention matrices, so it is only for checks."""

import torch
from torch import Tensor

from mutoscope.attention._blocks import Blocks, Plan, wide


def _logits(blocks: Blocks, queries: Tensor) -> Tensor:
    """[heads, queries, key blocks, block size]"""
    logits = torch.einsum("hqd,hjud->hqju", wide(queries) * blocks.scale, wide(blocks.k))
    return logits.masked_fill(~blocks.real, -torch.inf)


def log_masses(blocks: Blocks) -> Tensor:
    return _logits(blocks, blocks.q_mean).logsumexp(3)


def shares(blocks: Blocks, bias: Tensor) -> Tensor:
    logits = torch.einsum("hiud,hjd->hiuj", wide(blocks.q) * blocks.scale, wide(blocks.k_mean)) + bias[:, :, None]
    return (logits.softmax(3) * blocks.real[:, :, None]).sum(2) / blocks.sizes[:, None]


def weighted_values(blocks: Blocks, shift: Tensor) -> Tensor:
    weights = (_logits(blocks, blocks.q_mean) + shift[..., None]).exp()
    return torch.einsum("hiju,hjud->hid", weights, wide(blocks.v))


def attend(blocks: Blocks, plan: Plan) -> Tensor:
    heads, count, block, dim = blocks.q.shape
    keep, bias, offset = (part.repeat_interleave(block, 1) for part in (plan.keep, plan.bias, plan.offset))
    q = wide(blocks.q.flatten(1, 2)) * blocks.scale
    exact = _logits(blocks, blocks.q.flatten(1, 2)).masked_fill(~keep[..., None], -torch.inf).flatten(2)
    estimated = q @ wide(blocks.k_mean).mT + bias
    w, e = torch.cat([estimated, exact], 2).softmax(2).split([count, count * block], 2)
    out = (
        e @ wide(blocks.v.flatten(1, 2)) + w @ wide(blocks.v_mean) + w.sum(2, keepdim=True) * (q @ plan.slope + offset)
    )

    real = blocks.real.flatten()
    rows = blocks.rows.flatten(1)[:, real, None].long().expand(heads, -1, dim)
    return torch.empty_like(out[:, real]).scatter_(1, rows, out[:, real]).transpose(0, 1).to(blocks.q.dtype)
