import dataclasses
import json

import pytest
import torch

from benchmarks.gpu import paths
from mutoscope.models.spec import Causal, Dims
from mutoscope.models.table import MODELS
from tests.support.checkpoints import tiny_vae
from tests.support.pretend_gpu import CUDA, FusedLayout, pretend_gpu

SMALL = {"dims": Dims(2, 1, 32, 16, 16, 16), "size": (32, 16), "frames": 5, "steps": 1, "causal": Causal(1, 2)}
SPEC = dataclasses.replace(MODELS["self-forcing"], **SMALL)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(paths, "ROUNDS", 1)
    monkeypatch.setattr(paths, "stock_vae", lambda spec, device: tiny_vae(residual=False).to(device))
    monkeypatch.setattr(paths, "peak_bytes", lambda work, device: 0)

    @torch.no_grad()
    def run(*groups, budget=600):
        rows = []
        monkeypatch.setattr(paths, "GROUPS", [(group, SPEC) for group in groups])
        with pretend_gpu():
            passed = paths.run_part(CUDA, rows.append, budget)
        return passed, json.loads(json.dumps(rows))

    return run


def test_every_path_is_checked_and_timed(run):
    passed, rows = run(*dict(paths.GROUPS))
    assert passed, rows
    names = {row["path"] for row in rows}
    assert {"fused", "fused, fp8", "fused, bf16", "tiny", "none resident", "flash", "CUDA graph"} <= names
    assert all(row["seconds"] > 0 for row in rows)
    assert next(row for row in rows if row["path"] == "fused, fp8")["error"] > 0


def test_a_path_that_fell_back_or_is_wrong_fails_the_part(run, monkeypatch):
    monkeypatch.setattr(FusedLayout, "add_gated", lambda self, x, update, gate: x)
    passed, rows = run(paths.blocks)
    assert not passed and [row["path"] for row in rows if row["fell_back"]] == ["fused"]

    def wrong(spec, device):
        return {"plain": paths.Path(lambda: torch.ones(2)), "fast": paths.Path(lambda: torch.full((2,), 1.1))}

    assert not run(wrong)[0]


def test_a_group_that_does_not_fit_is_recorded_as_skipped(run):
    def too_large(spec, device):
        raise torch.OutOfMemoryError("CUDA out of memory")

    assert run(too_large)[1][0]["skipped"] == "out of memory"
    assert run(too_large, budget=-1)[1][0]["skipped"] == "out of time"
