"""Faults for real worker processes. A test puts this folder on their PYTHONPATH, and asks for one by the prompt."""

import contextlib
import glob
import os
import signal
import sys
import time


def inject_faults():
    from mutoscope.pipeline.denoise import GuidedModel

    step = GuidedModel.__call__

    def faulty(self, *arguments):
        prompt = self._request.prompt
        if os.path.exists(f"broken-{os.getpid()}") or (
            prompt.endswith("fault: raise") and not os.path.exists("mended")
        ):
            raise RuntimeError("an injected fault")
        if prompt.startswith("fault: cuda") and not os.path.exists(prompt):  # once for each such prompt
            open(prompt, "w").close()
            open(f"ruined-{os.getpid()}", "w").close()
        if os.path.exists(f"ruined-{os.getpid()}"):  # as on a GPU, every later call in this process fails too
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if prompt == "fault: die":
            os.kill(os.getpid(), signal.SIGKILL)
        if prompt == "fault: out of memory":
            raise RuntimeError("CUDA out of memory")
        if prompt.startswith("fault: hang") and not os.path.exists(prompt):
            open(prompt, "w").close()
            time.sleep(3600)
        if prompt.startswith("slow"):
            time.sleep(0.1)
        return step(self, *arguments)

    GuidedModel.__call__ = faulty


def takes_a_ticket():
    """Each file named `load-fails-*` fails one process's load."""
    for ticket in glob.glob("load-fails-*"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(ticket)
            return True
    return False


def fail_to_load():
    from mutoscope.errors import ModelError

    raise ModelError("an injected fault in loading")


if {"mutoscope.worker.process", "mutoscope.batch.process"} & set(sys.orig_argv):
    from mutoscope import startup

    if takes_a_ticket():
        startup.import_engine = fail_to_load
    else:
        startup.import_engine()
        inject_faults()
