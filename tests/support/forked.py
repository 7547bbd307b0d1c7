"""The command line in a real process, forked from one that has imported the engine and done nothing else.

That spares each run the seconds of importing torch and diffusers. A test of what a command imports, or of a variable
that a library reads when it is imported, needs a cold start: `tests.support.files.mutoscope`.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from tests.support.files import ROOT

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preload"])


def run_forked(*args, cwd=None):
    """Gives what `subprocess.run` would."""
    command = ["mutoscope", *map(str, args)]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
        process = _FORKS.Process(target=_main, args=(command, cwd or os.getcwd(), dict(os.environ), outputs))
        with chdir(ROOT):  # where a new fork server finds `tests`
            process.start()
        try:
            process.join(300)
            assert process.exitcode is not None, f"{command} is still running"
        finally:
            process.kill()
        return subprocess.CompletedProcess(command, process.exitcode, *(path.read_text() for path in outputs))


def _main(command, cwd, environment, outputs):
    for descriptor, path in enumerate(outputs, start=1):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = command
    runpy.run_module("mutoscope", run_name="__main__")
