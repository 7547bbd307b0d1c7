"""Faults for real worker processes. A test puts this folder on their PYTHONPATH, and asks for one by the prompt."""

import os
import signal
import sys
import time

if {"mutoscope.worker.process", "mutoscope.batch.renderer"} & set(sys.orig_argv):
    from mutoscope.pipeline.denoise import GuidedModel

    step = GuidedModel.__call__

    def faulty(self, *arguments):
        prompt = self._request.prompt
        if os.path.exists(f"broken-{os.getpid()}") or (
            prompt.endswith("fault: raise") and not os.path.exists("mended")
        ):
            raise RuntimeError("an injected fault")
        if prompt == "fault: die":
            os.kill(os.getpid(), signal.SIGKILL)
        if prompt == "fault: hang" and not os.path.exists("hung"):
            open("hung", "w").close()
            time.sleep(3600)
        if prompt.startswith("slow"):
            time.sleep(0.1)
        return step(self, *arguments)

    GuidedModel.__call__ = faulty
