"""Run a file of tests in Triton's interpreter, which must be chosen before Triton is imported.

This module is also a pytest plugin of that run.
"""

import os
import subprocess
import sys

import pytest


def run_interpreted(path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", __name__, str(path)]
    return subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)


@pytest.fixture(autouse=True)
def patch_the_language_once_a_launch(monkeypatch):
    """The interpreter redefines all of `triton.language` at each call inside a kernel, even at each `tl.sum`."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    modules = set()

    def patch_once(function):
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **options):
        modules.clear()
        return launch(*args, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
