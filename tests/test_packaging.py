import os
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.files import ROOT, read_video


def test_the_wheel_renders_from_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "mutoscope", source / "mutoscope", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip, alone = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *alone, source, "-w", tmp_path], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 20e6
    subprocess.run([*pip, "install", *alone, wheel, "--target", tmp_path / "site"], check=True)
    for name in ("*.py", "*.c", "*.json", "*.safetensors", "*.html", "*.js", "*.css"):
        wanted, installed = (
            {p.relative_to(top) for p in top.glob(f"mutoscope/**/{name}")} for top in (source, tmp_path / "site")
        )
        assert installed == wanted

    code = "from mutoscope.cli import main, __file__ as where; print(where); main()"
    command = [sys.executable, "-c", code, "render", "a ball", "--model", "demo", "--steps", "2"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert run.stdout.startswith(str(tmp_path / "site"))
    assert read_video(tmp_path / "video.mp4")[0].shape == (33, 64, 64, 3)


def pins():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pairs = (line.split("==") for line in lines if not line.startswith("#"))
    return {canonicalize_name(name): version for name, version in pairs}


def test_every_dependency_is_pinned_within_its_declared_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        assert pins()[canonicalize_name(requirement.name)] in requirement.specifier, requirement


@pytest.mark.skipif(not os.environ.get("MUTOSCOPE_TEST_EVERYTHING"), reason="only CI must run on the pinned versions")
def test_the_kernels_are_tested_on_the_triton_that_users_get():
    assert metadata.version("triton") == pins()["triton"]


def test_the_engine_renders_without_ffmpeg():
    code = (
        "import gc, sys; gc.disable(); sys.modules.update(imageio_ffmpeg=None);"
        "from mutoscope import Engine, VideoRequest;"
        "print(Engine.load('demo').render(VideoRequest(prompt='a ball', num_inference_steps=1)).frames.shape);"
        "gc.freeze()"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout == "(33, 64, 64, 3)\n", run.stderr
