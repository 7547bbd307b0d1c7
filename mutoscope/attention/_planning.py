"""Which blocks to compute exactly, and how to estimate the rest. No step waits for the host."""

import torch
from torch import Tensor

from mutoscope.attention._blocks import Blocks, Kernels, Plan, wide

_SAMPLES = 16  # tokens of a block that its spread is estimated from


def formula_plan(blocks: Blocks, density: float) -> Plan:
    """PISA (arXiv 2602.01077): top-k by block means, and each other block counted as n copies of its mean."""
    scores = wide(blocks.q_mean) @ wide(blocks.k_mean).mT
    keep = top(scores, max(1, round(density * scores.shape[2])))
    bias = blocks.sizes.to(scores.dtype).log().expand_as(scores).masked_fill(keep, -torch.inf)
    return Plan(keep, bias, _slope(blocks), torch.zeros_like(wide(blocks.v_mean)))


def anchored_plan(blocks: Blocks, log_masses: Tensor, keep: Tensor, kernels: Kernels) -> Plan:
    """The formula, corrected so that it is exact for each block's mean query.

    What is left over is the product of two small things: a query's and a key's distance from their block means.
    """
    anchor = wide(blocks.q_mean) * blocks.scale
    rest = log_masses.masked_fill(keep, -torch.inf)
    total = rest.logsumexp(2, keepdim=True).nan_to_num(neginf=0)
    exact = kernels.weighted_values(blocks, (-total).expand_as(rest).masked_fill(keep, -torch.inf))
    estimated = (rest - total).exp() @ wide(blocks.v_mean)
    slope = _slope(blocks)
    return Plan(keep, rest - anchor @ wide(blocks.k_mean).mT, slope, exact - estimated - anchor @ slope)


def _slope(blocks: Blocks) -> Tensor:
    """[heads, dim, dim]: how values change with keys inside a block, on average."""
    residual, values = (blocks.k - blocks.k_mean[:, :, None]).flatten(1, 2), blocks.v.flatten(1, 2)
    if values.dtype == torch.float16:  # the sum would overflow
        residual, values = residual.float(), values.float()
    return wide(residual.mT @ values) / blocks.tokens


def expected_errors(blocks: Blocks, log_masses: Tensor, kernels: Kernels) -> Tensor:
    """[heads, i, j]: the squared error of estimating a pair of blocks, relative to the head's output.

    It is the pair's share of the attention, times the spread of the logits that the estimate leaves out,
    times the distance of the block's values from the output.
    """
    # Row by row: a block that only a few of the queries look at is invisible to their mean.
    share = kernels.shares(blocks, log_masses - wide(blocks.q_mean) * blocks.scale @ wide(blocks.k_mean).mT)
    v_mean = wide(blocks.v_mean)
    output = share @ v_mean
    dq, dk, dv = (
        _residuals(blocks, x, mean)
        for x, mean in ((blocks.q, blocks.q_mean), (blocks.k, blocks.k_mean), (blocks.v, blocks.v_mean))
    )
    q_spread, k_spread = _spread(dq, dk), _spread(dk, dq)
    k_spread = k_spread / k_spread.mean(1, keepdim=True).clamp(min=1e-30)
    power = output.square().sum(2)
    reach = v_mean.square().sum(2) + dv.square().sum(3).mean(2)
    distance = torch.baddbmm(power[:, :, None] + reach[:, None], output, v_mean.mT, alpha=-2).clamp_(min=0)
    rows = q_spread * blocks.sizes / power.mean(1, keepdim=True).clamp(min=1e-30)
    return share.square_().mul_(distance).mul_(rows[:, :, None]).mul_(k_spread[:, None])


def _residuals(blocks: Blocks, x: Tensor, mean: Tensor) -> Tensor:
    stride = max(1, x.shape[2] // _SAMPLES)
    return wide(x[:, :, ::stride] - mean[:, :, None]) * blocks.real[:, ::stride, None]


def _spread(own: Tensor, other: Tensor) -> Tensor:
    """[heads, blocks]: the variance of the products of a block's residuals with the other side's."""
    flat, other = own.flatten(1, 2), other.flatten(1, 2)
    return (flat @ (other.mT @ other / other.shape[1]) * flat).view(*own.shape[:2], -1).mean(2)


def select(blocks: Blocks, errors: Tensor, density: float) -> Tensor:
    """Spend one budget over all heads and query blocks, on the pairs that would be estimated worst."""
    heads, _, block, _ = blocks.q.shape
    count = errors.numel() if density == 1 else int(density * heads * (blocks.tokens / block) ** 2)
    first = top(errors.flatten(), count).view_as(errors)
    # Heads are judged by the root of their squared error, so a gain counts for less in one that is far off.
    left = errors.masked_fill(first, 0).sum((1, 2), keepdim=True).sqrt()
    return top((errors / left.clamp(min=1e-15)).flatten(), count).view_as(errors)


def top(scores: Tensor, count: int) -> Tensor:
    """A mask of exactly the `count` highest along the last axis."""
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(count, sorted=False).indices, True)


def computed_share(blocks: Blocks, keep: Tensor) -> Tensor:
    """[heads]: the share of query-key pairs that are computed exactly."""
    share = blocks.sizes / blocks.tokens
    return (keep * share).sum(2) @ share
