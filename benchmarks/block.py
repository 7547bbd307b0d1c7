"""One Wan 1.3B block at real width and 480p length, beside diffusers' block, on whichever device is there."""

import argparse
import copy
from typing import Any

import torch
from diffusers import WanTransformer3DModel

from benchmarks.measure import default_device, describe, interleaved
from mutoscope.attention._dense import dense_attention
from mutoscope.attention._policy import SparsePolicy
from mutoscope.attention._protocol import Attention, Site
from mutoscope.pipeline.parts import pick_dtype
from mutoscope.pipeline.transformer import Context, Transformer, rope_table


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=21, help="latent frames")
    parser.add_argument("--rounds", type=int, default=2)
    args, device = parser.parse_args(), default_device()
    torch.manual_seed(0)
    dtype, grid = pick_dtype(None, device), (args.frames, 30, 52)
    stock: Any = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=1).to(device)
    for name, part in stock.blocks[0].named_children():
        part.to(torch.float32 if name.startswith("norm") else dtype)  # as from_pretrained leaves them
    stock.condition_embedder.text_embedder.to(dtype)
    ours = Transformer.adopt(copy.deepcopy(stock))

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    x, modulation, context = noise(1, grid[0], 30 * 52, 1536), noise(1, 6, 1536) / 4, Context(noise(1, 100, 4096))
    ours._embed(context, dtype)
    text = stock.condition_embedder.text_embedder(torch.nn.functional.pad(context.text, (0, 0, 0, 412)))
    stock_rope, rope = stock.rope(torch.empty(1, 1, grid[0], 60, 104)), rope_table(grid, 128, device)

    def block(attention: Attention) -> torch.Tensor:
        return ours.blocks[0](x, modulation[:, None], rope, context, attention, Site(grid))

    contenders = {
        "diffusers": lambda: stock.blocks[0](x.flatten(1, 2), text, modulation, stock_rope),
        "dense": lambda: block(dense_attention),
        "sparse, cold": lambda: block(SparsePolicy(0, 1, 0.125)),
    }
    times = interleaved(contenders, args.rounds, device, warm_up=device.type == "cuda")
    print(f"{describe(device)}; {x.shape[1] * x.shape[2]} tokens")
    for name, time in times.items():
        print(f"{name:14} {time:8.3f} s  {times['diffusers'] / time:5.2f}x diffusers")


if __name__ == "__main__":
    main()
