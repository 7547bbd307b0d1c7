"""Run by test_triton.py with TRITON_INTERPRET=1, which must be set before Triton is imported."""

import random

import pytest
import torch

from mutoscope.attention import _reference
from mutoscope.attention._blocks import pack, tile_layout
from mutoscope.attention._choice import error_limit, kernel_error
from mutoscope.attention._fidelity import Fidelity
from mutoscope.attention._planning import formula_plan
from mutoscope.attention._protocol import Site
from mutoscope.attention._sparse import route
from mutoscope.attention._triton import Triton
from mutoscope.attention._vsa import Vsa

CPU = torch.device("cpu")
BOTH = pytest.mark.parametrize("kernels", [Triton(), Triton(descriptors=True)], ids=["pointers", "descriptors"])


@BOTH
def test_the_start_up_check(kernels):
    assert kernel_error(kernels, CPU, torch.float32, tokens=200) < error_limit(torch.float32)


@BOTH
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_and_uneven_budgets(kernels, seed):
    rng = random.Random(seed)
    tokens, heads, dim = rng.randint(1, 120), rng.randint(1, 2), rng.choice([6, 24, 32])
    dtype = (torch.float32, torch.float16)[seed % 2]  # the interpreter's bf16 products are wrong
    q, k, v = torch.randn(3, tokens, heads, dim, generator=torch.Generator().manual_seed(seed)).to(dtype)
    tuned, plain = (route(2 * q, k, v, (1, 1, tokens), 0.3, these) for these in (kernels, _reference))
    plain.keep[0, 0], plain.keep[-1, -1] = False, True
    tuned.keep = plain.keep
    got, want = tuned.attend().float(), plain.attend().float()
    assert (got - want).norm() / want.norm() < error_limit(dtype)


def test_more_blocks_than_one_tile_or_span_holds():
    q, k, v = torch.randn(3, 16 * 35 + 3, 1, 16, generator=torch.Generator().manual_seed(0))
    tuned, plain = (route(q, k, v, (1, 1, len(q)), 0.03, these) for these in (Triton(), _reference))
    torch.testing.assert_close(tuned.errors, plain.errors, atol=0, rtol=1e-3)
    tuned.keep = plain.keep
    torch.testing.assert_close(tuned.attend(), plain.attend(), atol=1e-5, rtol=0)


@BOTH
def test_the_formula_on_tiles(kernels):
    blocks = pack(
        *torch.randn(3, 5 * 6 * 7, 2, 16, generator=torch.Generator().manual_seed(0)), tile_layout((5, 6, 7), CPU)
    )
    plan = formula_plan(blocks, 0.25)
    torch.testing.assert_close(kernels.attend(blocks, plan), _reference.attend(blocks, plan), atol=1e-5, rtol=0)


def test_vsa_on_tiles_that_overhang_the_grid():
    q, k, v, gate = torch.randn(4, 1, 5 * 6 * 3, 1, 16, generator=torch.Generator().manual_seed(0))
    got, want = (
        Vsa(0.5, these, None, Fidelity())(q, k, v, Site((5, 6, 3), gate=gate)) for these in (Triton(), _reference)
    )
    torch.testing.assert_close(got, want, atol=1e-5, rtol=0)
