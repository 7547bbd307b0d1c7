"""Sparse attention's time beside torch's dense attention and FlexAttention, on whichever device is there."""

import argparse
import math
from functools import partial

import torch

from benchmarks import peers
from benchmarks.measure import Work, default_device, describe, interleaved, peak_bytes
from mutoscope.attention import sparse_attention
from mutoscope.attention._choice import sparse_pays
from mutoscope.attention._dense import dense_attention
from mutoscope.attention._policy import REUSE
from mutoscope.attention._protocol import Grid
from mutoscope.attention._sparse import kernels_for

LENGTHS = ((2, 30, 52), (4, 30, 44), (5, 32, 52), (11, 30, 52), (21, 30, 52), (21, 48, 80))


def measure(grid: Grid, args: argparse.Namespace, with_peers: bool) -> tuple[dict[str, float], dict[str, Work]]:
    qkv = peers.inputs(grid, args.heads, args.dim, default_device())
    q, k, v = qkv
    contenders: dict[str, Work] = {
        "dense": partial(dense_attention, *qkv),
        "cold": partial(sparse_attention, q, k, v, grid, args.density),
        "in a run": peers.in_a_run(qkv, grid, args.density),
    }
    if with_peers:
        contenders["tile formula"] = partial(sparse_attention, q, k, v, grid, args.density, method="tiles")
        contenders["FlexAttention"] = peers.flex(qkv, args.density)
    for name in contenders.keys() - {"dense"} if qkv.is_cpu else contenders:
        contenders[name]()
    times = interleaved(contenders, args.rounds, qkv.device, warm_up=False)
    times["in a run"] /= REUSE
    return times, contenders


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--density", type=float, default=0.125)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lengths", action="store_true", help="time and memory from 3k to 80k tokens")
    args, device = parser.parse_args(), default_device()
    print(f"{describe(device)}; {args.heads} heads of {args.dim}, density {args.density}")
    if not args.lengths:
        times = measure((21, 30, 52), args, with_peers=True)[0]
        for name, time in times.items():
            print(f"{name:14} {time * 1000:9.1f} ms  {times['dense'] / time:5.2f}x dense")
        return
    print("tokens   dense ms    cold  in a run  dense MB  sparse MB  auto picks")
    for grid in LENGTHS:
        times, contenders = measure(grid, args, with_peers=False)
        dense, sparse = (peak_bytes(contenders[name], device) / 1e6 for name in ("dense", "cold"))
        shape, dtype = (math.prod(grid), args.heads, args.dim), peers.inputs((1, 1, 1), 1, 1, device).dtype
        pays = sparse_pays(shape, args.density, device, dtype, kernels_for(device), dense_attention)
        ratios = f"{times['dense'] / times['cold']:6.2f}x {times['dense'] / times['in a run']:8.2f}x"
        choice = "sparse" if pays else "dense"
        print(f"{shape[0]:6} {times['dense'] * 1000:10.1f} {ratios} {dense:9.0f} {sparse:10.0f}  {choice}")


if __name__ == "__main__":
    main()
