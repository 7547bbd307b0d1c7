import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mutoscope.attention._choice import error_limit, kernel_error
from mutoscope.attention._sparse import kernels_for, route

triton = pytest.importorskip("triton")

SHARED_MEMORY = {80: 163, 89: 99, 90: 227, 120: 99}  # KiB that one thread block may use


def test_the_kernels_match_the_reference_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("interpreted.py"))]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


class Compiling:
    """Stands in for a kernel, and compiles it for the very arguments that the launcher passes."""

    def __init__(self, kernel, target, results):
        self.kernel, self.target, self.results = kernel, target, results

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, num_warps, num_stages, **constants):
        types = [triton.runtime.jit.mangle_type(arg) for arg in args]
        signature = dict(zip(self.kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
        aligned = [i for i, arg in enumerate(args) if torch.is_tensor(arg) or (type(arg) is int and arg % 16 == 0)]
        source = triton.compiler.ASTSource(
            self.kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in aligned}
        )
        target = triton.backends.compiler.GPUTarget("cuda", self.target, 32)
        self.results.append(triton.compile(source, target, {"num_warps": num_warps, "num_stages": num_stages}))


@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_the_kernels_compile_to_tensor_cores_without_spills(target, monkeypatch, tmp_path):
    from mutoscope.attention import _triton, _triton_kernels

    compiled = []
    for name in ("attend", "anchors", "shares"):
        monkeypatch.setattr(_triton_kernels, name, Compiling(getattr(_triton_kernels, name), target, compiled))
    q = torch.randn(4100, 2, 128).bfloat16()
    route(q, q, q, (4, 25, 41), 0.125, _triton.Triton.pinned(divmod(target, 10))).attend()

    assert len(compiled) == 4
    for kernel in compiled:
        assert re.search(r"wgmma\.mma_async.*bf16" if target == 90 else r"mma\.sync.*bf16", kernel.asm["ptx"])
        assert ("cp.async.bulk.tensor" in kernel.asm["ptx"]) == (target == 90)
        assert kernel.metadata.shared <= 1024 * SHARED_MEMORY[target]
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
        usage = subprocess.run(dump, capture_output=True, text=True, check=True).stdout
        print(kernel.name, kernel.metadata.shared, usage.split("\n")[-2][:40])
        assert "STACK:0 " in usage and "LOCAL:0 " in usage, usage


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_kernels_match_the_reference_on_this_gpu():
    device = torch.device("cuda")
    assert kernel_error(kernels_for(device), device, torch.bfloat16) < error_limit(torch.bfloat16)
