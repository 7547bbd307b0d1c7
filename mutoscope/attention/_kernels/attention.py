# mypy: disable-error-code="no-untyped-def"
"""The main kernel, and the lists that it follows. Every tensor is contiguous.

A program takes a tile of GROUP query blocks, one or two. It visits each key block that either of them keeps.
"""

from typing import Any

import triton
import triton.language as tl

from mutoscope.attention._kernels.tiles import LOG2E, LOWEST, NEVER, load_tile, size_of
from mutoscope.attention._work import Work, does


def _visits(a: Any) -> int:
    """At most: two blocks of a tile may keep the same keys, and the host does not know how often."""
    return min(a.pairs, a.Kept.numel())


@does(lambda a: Work(size_of(a.Keep, a.Sizes, a.Counts) + 4 * _visits(a)))
@triton.jit(do_not_specialize=["pairs"])
def lists(Keep, Sizes, Kept, Counts, pairs, blocks, GROUP: tl.constexpr, CHUNK: tl.constexpr):
    """One tile's list, by a prefix sum. An entry is a key block, its size, and a bit for each query block."""
    head = tl.program_id(1).to(tl.int64)
    tile = head * tl.num_programs(0) + tl.program_id(0)
    i = tl.program_id(0) * GROUP
    count = 0
    for start in range(0, blocks, CHUNK):
        j = start + tl.arange(0, CHUNK)
        row = Keep + (head * blocks + i) * blocks + j
        members = tl.load(row, j < blocks, 0).to(tl.int32)
        if GROUP == 2:
            members += 2 * tl.load(row + blocks, (j < blocks) & (i + 1 < blocks), 0).to(tl.int32)
        wanted = (members != 0).to(tl.int32)
        entry = (j << 9) + (tl.load(Sizes + j, j < blocks, 0) << 2) + members
        tl.store(Kept + tile * blocks + count + tl.cumsum(wanted, 0) - 1, entry, members != 0)
        count += tl.sum(wanted, 0)
    tl.store(Counts + tile, count)


@triton.jit
def _absorb(logits, values, peak, total, acc):
    """One step of the online softmax."""
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2(logits - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), acc


@triton.jit
def _by_block(first, apart, mask, other, second, GROUP: tl.constexpr):
    """A row of a table for each row of the tile. The second block's lies `apart` from the first's."""
    rows = tl.load(first, mask, other)[None, :]
    if GROUP == 2:
        rows = tl.where(second[:, None], tl.load(first + apart, mask, other)[None, :], rows)
    return rows


@triton.jit
def _floats(q, step, dtype: tl.constexpr, INT8: tl.constexpr):
    if INT8:
        q = (q.to(tl.float32) * step[:, None]).to(dtype)
    return q


def _attend_work(a: Any) -> Work:
    tiles, heads = a.grid
    # Queries are read once more for the slope, and in 8 bits once more again.
    moved = (2 + a.INT8) * size_of(a.Q) + size_of(a.K, a.V, a.KMean, a.VMean, a.Out) + 4 * _visits(a)
    moved += size_of(a.Sizes, a.Rows, a.Counts, a.Bias, a.Slope, a.Offset, a.Schedule)
    if a.blocks % a.GROUP:  # the last block stands in for its missing partner
        moved += size_of(a.Bias, a.Offset) / a.blocks
    if a.INT8:
        moved += size_of(a.Steps)
    columns = 2 * a.BLOCK * _visits(a) + heads * tiles * (2 * a.means + a.DIM)
    return Work(moved, 2 * a.GROUP * a.BLOCK * a.DIM * columns)


@does(_attend_work)
@triton.jit(do_not_specialize=["pairs"])
def attend(
    Q, K, V, KMean, VMean, Steps, Sizes, Rows, Kept, Counts, Bias, Slope, Offset, Schedule, Out,
    scale, pairs, blocks, means,
    BLOCK: tl.constexpr, DIM: tl.constexpr, DESCRIPTORS: tl.constexpr, GROUP: tl.constexpr, INT8: tl.constexpr,
):  # fmt: skip
    """One tile of one head. `means` is `blocks` rounded up to whole tiles, and `pairs` is for `_attend_work`."""
    dtype: tl.constexpr = Out.dtype.element_ty
    head = tl.program_id(1).to(tl.int64)
    heads = tl.num_programs(1)
    tiles = head * tl.num_programs(0)
    tile = tl.load(Schedule + tiles + tl.program_id(0)).to(tl.int32)
    index = head * blocks + tile * GROUP
    slots = tl.arange(0, BLOCK)
    dims = tl.arange(0, DIM)
    rows = tl.arange(0, GROUP * BLOCK)
    # The last tile may have no second block. Its first then stands in, and is stored once.
    paired = tl.minimum(blocks - 1 - tile * GROUP, GROUP - 1)
    second = rows >= BLOCK
    queries = Q + index * BLOCK * DIM + (rows % (BLOCK + BLOCK * paired))[:, None] * DIM
    step = 1.0
    if INT8:
        step = tl.load(Steps + index + second.to(tl.int32) * paired)

    peak = tl.full([GROUP * BLOCK], LOWEST, tl.float32)
    total = tl.zeros([GROUP * BLOCK], tl.float32)
    acc = tl.zeros([GROUP * BLOCK, DIM], tl.float32)
    q = _floats(tl.load(queries + dims[None, :]), step, dtype, INT8)
    for start in range(0, means, BLOCK):
        k = load_tile(KMean, head * means + start, BLOCK, DIM, DESCRIPTORS)
        v = load_tile(VMean, head * means + start, BLOCK, DIM, DESCRIPTORS)
        columns = start + slots
        bias = _by_block(Bias + index * blocks + columns, paired * blocks, columns < blocks, NEVER, second, GROUP)
        logits = tl.dot(q, k.T, input_precision="ieee") * (scale * LOG2E) + bias * LOG2E
        peak, total, acc = _absorb(logits, v, peak, total, acc)

    # The linear term joins here, where `total` is the estimate's weight; later decays rescale it with the rest.
    offset = _by_block(Offset + index * DIM + dims, paired * DIM, dims < DIM, 0.0, second, GROUP)
    acc = acc / tl.maximum(total, 1.0)[:, None] + offset
    for start in tl.range(0, DIM, 16, num_stages=1):  # in slices: the whole matrix would spill registers
        part = start + tl.arange(0, 16)
        left = _floats(tl.load(queries + part[None, :]), step, dtype, INT8)
        right = tl.load(Slope + head * DIM * DIM + part[:, None] * DIM + dims[None, :])
        acc = tl.dot(left, right, acc, input_precision="ieee")
    acc *= total[:, None]

    if INT8:
        q = tl.load(queries + dims[None, :])
    entries = Kept + (tiles + tile) * blocks
    for n in range(0, tl.load(Counts + tiles + tile)):
        entry = tl.load(entries + n)
        j = head * blocks + (entry >> 9)
        keys = load_tile(K, j * BLOCK, BLOCK, DIM, DESCRIPTORS)
        values = load_tile(V, j * BLOCK, BLOCK, DIM, DESCRIPTORS)
        padding = tl.where(slots < ((entry >> 2) & 127), 0.0, NEVER)[None, :]
        if INT8:
            factor = step * (tl.load(Steps + heads * blocks + j) * scale * LOG2E)
            exact = tl.dot(q, keys.T).to(tl.float32) * factor[:, None] + padding
        else:
            exact = tl.dot(q, keys.T, input_precision="ieee") * (scale * LOG2E) + padding
        if GROUP == 2:
            exact = tl.where((entry & tl.where(second, 2, 1))[:, None] != 0, exact, NEVER)
        peak, total, acc = _absorb(exact, values, peak, total, acc)

    i = tile * GROUP + second.to(tl.int32)
    real = rows % BLOCK < tl.load(Sizes + i, i < blocks, 0)
    places = tl.load(Rows + index * BLOCK + rows, real, 0).to(tl.int64)
    target = Out + (places[:, None] * heads + head) * DIM + dims[None, :]
    tl.store(target, (acc / total[:, None]).to(dtype), real[:, None])
