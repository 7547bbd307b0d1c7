import pytest

from benchmarks.cost import render
from benchmarks.cost.rates import H100
from mutoscope.models.table import MODELS


def test_both_sides_do_the_same_products_and_ours_moves_less():
    stock, ours = (forward("5b", H100).block for forward in (render.stock_forward, render.our_forward))
    tokens, width, ffn = 31 * 22 * 40, 3072, 14336
    assert ours.total("products").flops == 2 * tokens * (6 * width**2 + 2 * width * ffn)
    assert stock.total("products").flops == ours.total("products").flops + 2 * 512 * 2 * width**2  # the text's keys
    assert stock.total("self-attention") == ours.total("self-attention")
    assert ours.total("elementwise").bytes < stock.total("elementwise").bytes / 5


def test_the_fused_decoder_does_the_same_convolutions_with_less_between_them():
    stock, ours = (render.decode(MODELS["wan2.1-1.3b"], name, H100)[1] for name in ("diffusers", "fused"))
    assert ours.total().flops == stock.total().flops
    assert ours.total("elementwise").bytes < stock.total("elementwise").bytes / 2


def test_a_causal_block_costs_its_five_passes_over_a_full_window():
    frame, width, ffn = 30 * 52, 1536, 8960
    attention = 4 * 3 * frame * 21 * frame * width / H100.rates["dense"]
    products = 2 * 3 * frame * (6 * width**2 + 2 * width * ffn) / H100.rates["bf16"]
    floor = 5 * 30 * (attention + products)
    assert render.causal_block_seconds(MODELS["self-forcing"], H100) == pytest.approx(1.15 * floor, rel=0.1)
