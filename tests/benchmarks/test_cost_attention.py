"""Counts, which are the same on every machine. Nothing here is timed."""

import pytest
import torch

pytest.importorskip("triton")

import triton

from benchmarks.cost import attention
from benchmarks.cost.counter import counting, meta
from benchmarks.cost.rates import MODELS
from mutoscope.attention import sparse_attention


def test_a_cold_call_at_480p_is_few_launches_and_bytes():
    count = attention.cold(MODELS["1.3b"])
    assert count.total().launches <= 150 and count.total().bytes <= 5e9
    kernels = {row.name.removeprefix("triton ") for row in count.launches if row.name.startswith("triton")}
    assert kernels == {"split", "pack", "slope", "anchors", "shares", "lists", "attend"}
    dense = 4 * 32760**2 * 12 * 128
    assert 0.125 * dense < count.total("attend").flops < 0.15 * dense


@pytest.mark.parametrize(("model", "cold", "in_a_run"), [("1.3b", 1.8, 3), ("5b", 1.8, 3), ("14b", 2.3, 3.5)])
def test_the_estimates(model, cold, in_a_run):
    found = attention.speed_ups(MODELS[model])
    assert cold <= found["attention_from_cold"] < found["attention_in_a_run"] < 8 * 450 / 650
    assert found["attention_in_a_run"] >= in_a_run


@pytest.mark.parametrize("options", [{}, {"method": "tiles"}, {"int8": True}])
def test_meta_tensors_need_no_counter(options):
    q = meta(2, 4200, 2, 128)
    out = sparse_attention(q, q, q, (6, 20, 35), **options)
    assert (out.shape, out.dtype, out.is_meta) == (q.shape, q.dtype, True)


def test_the_counter_on_known_operations():
    x = meta(4096, 4096)
    with counting() as count:
        x + x
        x + x[0]
        x @ x
        x[:1, :1] + 1
    plain, broadcast, product, tiny = count.launches
    assert plain.bytes == 3 * x.nbytes and plain.cautious == plain.floor == plain.bytes / 3e12
    assert broadcast.cautious == 2 * broadcast.floor
    assert product.flops == 2 * 4096**3 and product.cautious == product.flops / 700e12
    assert tiny.cautious == 5e-6


@triton.jit
def silent(X):
    pass


def test_a_kernel_that_states_no_work_is_refused():
    with counting(), pytest.raises(TypeError, match="silent must state its work"):
        silent[(1,)](torch.empty(1, device="meta"))
