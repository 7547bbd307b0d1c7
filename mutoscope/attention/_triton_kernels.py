# mypy: disable-error-code="no-untyped-def"
"""The GPU kernels. Logits are in base 2, and every tensor is contiguous."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
NEVER = tl.constexpr(float("-inf"))


@triton.jit
def _tile(source, row, ROWS: tl.constexpr, DIM: tl.constexpr, DESCRIPTORS: tl.constexpr):
    """ROWS rows of a [rows, DIM] matrix: through the copy engine on Hopper, by pointers elsewhere."""
    if DESCRIPTORS:
        tile = source.load([row.to(tl.int32), 0])
    else:
        within = tl.arange(0, ROWS)[:, None] * DIM + tl.arange(0, DIM)[None, :]
        tile = tl.load(source + row.to(tl.int64) * DIM + within)
    return tile


@triton.jit
def _absorb(logits, values, peak, total, acc):
    """One step of the online softmax."""
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2(logits - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), acc


@triton.jit
def _biased(q, k, Bias, j, blocks, scale):
    """Logits with the means of key blocks j."""
    bias = tl.load(Bias + j, j < blocks, NEVER)
    return tl.dot(q, k.T, input_precision="ieee") * (scale * LOG2E) + (bias * LOG2E)[None, :]


@triton.jit
def attend(
    Q, K, V, KMean, VMean, QRows, Sizes, Rows, Kept, Counts, Bias, Slope, Offset, Schedule, Out,
    scale, heads, blocks, means,
    BLOCK: tl.constexpr, DIM: tl.constexpr, DESCRIPTORS: tl.constexpr,
):  # fmt: skip
    """One query block of one head. `QRows` is `Q` as a pointer; `means` is `blocks` rounded up to whole tiles."""
    head = tl.program_id(1).to(tl.int64)
    i = tl.load(Schedule + head * blocks + tl.program_id(0))
    index = head * blocks + i
    slots, dims = tl.arange(0, BLOCK), tl.arange(0, DIM)
    q = _tile(Q, index * BLOCK, BLOCK, DIM, DESCRIPTORS)

    # Finite, so that a tile with nothing but -inf gives zeros and not NaN.
    peak = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, DIM], tl.float32)
    for start in range(0, means, BLOCK):
        k = _tile(KMean, head * means + start, BLOCK, DIM, DESCRIPTORS)
        v = _tile(VMean, head * means + start, BLOCK, DIM, DESCRIPTORS)
        logits = _biased(q, k, Bias + index * blocks, start + slots, blocks, scale)
        peak, total, acc = _absorb(logits, v, peak, total, acc)

    # The linear term joins here, where `total` is the estimate's weight; later decays rescale it with the rest.
    acc = acc / tl.maximum(total, 1.0)[:, None] + tl.load(Offset + index * DIM + dims)[None, :]
    for start in tl.range(0, DIM, 16, num_stages=1):  # in slices: the whole matrix would spill registers
        part = start + tl.arange(0, 16)
        left = tl.load(QRows + index * BLOCK * DIM + slots[:, None] * DIM + part[None, :])
        right = tl.load(Slope + head * DIM * DIM + part[:, None] * DIM + dims[None, :])
        acc = tl.dot(left, right, acc, input_precision="ieee")
    acc *= total[:, None]

    for n in range(0, tl.load(Counts + index)):
        j = tl.load(Kept + index * blocks + n)
        row = (head * blocks + j) * BLOCK
        k = _tile(K, row, BLOCK, DIM, DESCRIPTORS)
        v = _tile(V, row, BLOCK, DIM, DESCRIPTORS)
        logits = tl.dot(q, k.T, input_precision="ieee") * (scale * LOG2E)
        logits = tl.where(slots[None, :] < tl.load(Sizes + j), logits, NEVER)
        peak, total, acc = _absorb(logits, v, peak, total, acc)

    rows = tl.load(Rows + index * BLOCK + slots).to(tl.int64)
    target = Out + (rows[:, None] * heads + head) * DIM + dims[None, :]
    tl.store(target, (acc / total[:, None]).to(Out.dtype.element_ty), (slots < tl.load(Sizes + i))[:, None])


@triton.jit
def anchors(
    QMean, K, V, Sizes, Table, Out,
    scale, blocks,
    BLOCK: tl.constexpr, DIM: tl.constexpr, DESCRIPTORS: tl.constexpr, SPAN: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """64 mean queries against SPAN key blocks. `Table` is [heads, key blocks, query blocks].

    Without VALUES it writes log masses to `Table`. With it, it reads shifts there and writes this span's sum to `Out`.
    """
    head, span = tl.program_id(2).to(tl.int64), tl.program_id(1)
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    slots, dims, inside = tl.arange(0, BLOCK), tl.arange(0, DIM), i < blocks
    q = tl.load(QMean + (head * blocks + i[:, None]) * DIM + dims[None, :], inside[:, None], 0.0)
    acc = tl.zeros([64, DIM], tl.float32)
    for j in range(span * SPAN, tl.minimum(span * SPAN + SPAN, blocks)):
        row = (head * blocks + j) * BLOCK
        logits = tl.dot(q, _tile(K, row, BLOCK, DIM, DESCRIPTORS).T, input_precision="ieee") * (scale * LOG2E)
        logits = tl.where(slots[None, :] < tl.load(Sizes + j), logits, NEVER)
        entries = Table + (head * blocks + j) * blocks + i
        if VALUES:
            v = _tile(V, row, BLOCK, DIM, DESCRIPTORS)
            weights = tl.exp2(logits + (tl.load(entries, inside, NEVER) * LOG2E)[:, None])
            acc = tl.dot(weights.to(v.dtype), v, acc, input_precision="ieee")
        else:
            peak = tl.max(logits, 1)
            tl.store(entries, (peak + tl.log2(tl.sum(tl.exp2(logits - peak[:, None]), 1))) / LOG2E, inside)
    if VALUES:
        first = (head * tl.num_programs(1) + span) * blocks
        tl.store(Out + (first + i[:, None]) * DIM + dims[None, :], acc, inside[:, None])


@triton.jit
def shares(
    Q, KMean, Sizes, Bias, Out,
    scale, blocks, means,
    BLOCK: tl.constexpr, DIM: tl.constexpr, DESCRIPTORS: tl.constexpr,
):  # fmt: skip
    """One query block against every mean key, twice: for each row's total, then for the mean of the rows."""
    head, i = tl.program_id(1).to(tl.int64), tl.program_id(0)
    index, slots = head * blocks + i, tl.arange(0, BLOCK)
    q = _tile(Q, index * BLOCK, BLOCK, DIM, DESCRIPTORS)
    peak = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, means, BLOCK):
        k = _tile(KMean, head * means + start, BLOCK, DIM, DESCRIPTORS)
        logits = _biased(q, k, Bias + index * blocks, start + slots, blocks, scale)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logits - new_peak[:, None]), 1)
        peak = new_peak
    size = tl.load(Sizes + i)
    weight = tl.where(slots < size, 1.0 / (total * size), 0.0)
    for start in range(0, means, BLOCK):
        k = _tile(KMean, head * means + start, BLOCK, DIM, DESCRIPTORS)
        logits = _biased(q, k, Bias + index * blocks, start + slots, blocks, scale)
        mean = tl.sum(tl.exp2(logits - peak[:, None]) * weight[:, None], 0)
        tl.store(Out + index * blocks + start + slots, mean, start + slots < blocks)
