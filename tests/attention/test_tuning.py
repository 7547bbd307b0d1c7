"""The choice among a GPU's configurations, with the check and the clock stood in for."""

import pytest
import torch

pytest.importorskip("triton")

from mutoscope.attention import _cpu, _startup, _tuning
from mutoscope.attention._triton import Triton

CPU = torch.device("cpu")
SECONDS = {Triton(3): 2.0, Triton(2): 1.5, Triton(1): 1.0}


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    class Gpu:
        def __init__(self):
            self.wrong = {Triton(1)}
            self.timed = []

        def start(self, name="H100"):
            _tuning.remembered.cache_clear()
            self.timed.clear()
            return _startup.quickest_working(list(SECONDS), name, CPU, torch.bfloat16, 128)

    gpu = Gpu()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_startup, "passes", lambda kernels, *_: kernels not in gpu.wrong)
    monkeypatch.setattr(_tuning, "_workload", lambda *_: (None, None))
    monkeypatch.setattr(_tuning, "_seconds", lambda kernels, *_: gpu.timed.append(kernels) or SECONDS[kernels])
    yield gpu
    _tuning.remembered.cache_clear()


def test_the_quickest_right_one_is_picked_once_for_each_gpu(gpu):
    assert gpu.start() == Triton(2) and gpu.timed == [Triton(3), Triton(2)]
    assert gpu.start() == Triton(2) and not gpu.timed
    assert gpu.start("RTX 4090") == Triton(2) and gpu.timed


def test_a_stored_choice_is_still_checked(gpu, caplog):
    gpu.start()
    gpu.wrong.add(Triton(2))
    assert gpu.start() == Triton(3)
    gpu.wrong.add(Triton(3))
    assert gpu.start() is None and "Attention will be dense" in caplog.text


@pytest.mark.parametrize("text", ["", "[1]", '{"warps": 8}', '{"stages": 99}', '{"stages": [1]}'])
def test_a_damaged_file_is_timed_again(gpu, tmp_path, text):
    gpu.start()
    [path] = (tmp_path / "mutoscope").iterdir()
    path.write_text(text)
    assert gpu.start() == Triton(2) and gpu.timed


def test_it_needs_no_writable_folder(gpu, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    assert gpu.start() == Triton(2)


def test_the_timed_work_has_the_default_density(monkeypatch):
    monkeypatch.setattr(_tuning, "_TOKENS", 2040)
    _, plan = _tuning._workload(_cpu, CPU, torch.float32)
    assert 0.1 < plan.keep.float().mean() < 0.15
    shared = (plan.keep[:, ::2] & plan.keep[:, 1::2]).sum() / plan.keep[:, ::2].sum()
    assert 0.55 < shared < 0.8
