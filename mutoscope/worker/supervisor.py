"""Keep one worker process running on each device."""

import json
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO, cast

from mutoscope.errors import ModelError
from mutoscope.scheduler.backend import Backend
from mutoscope.worker.devices import device_environment
from mutoscope.worker.process import CANNOT_START

log = logging.getLogger(__name__)
_MAX_FAILED_STARTS = 3


class _Child:
    def __init__(self, backend: Backend, device: str, devices: list[str], failed_starts: int = 0) -> None:
        self.id, self.device, self.failed_starts = f"worker_{secrets.token_hex(6)}", device, failed_starts
        self.hung = False
        self.scratch = backend.settings.data_dir.absolute() / "scratch" / self.id
        self.scratch.mkdir(parents=True)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mutoscope.worker.process"],
            stdin=subprocess.PIPE,
            stdout=sys.stderr,
            env=os.environ | device_environment(device, devices),
            process_group=0,  # Ctrl-C goes to the supervisor alone
        )
        self.pipe = cast(IO[bytes], self.process.stdin)
        settings = backend.settings.model_dump(mode="json", exclude={"api_key"})
        orders = {"id": self.id, "device": device, "scratch": str(self.scratch), "settings": settings}
        with suppress(BrokenPipeError):
            self.pipe.write(json.dumps(orders).encode() + b"\n")
            self.pipe.flush()


class Supervisor:
    def __init__(self, backend: Backend, devices: list[str]) -> None:
        self._backend, self._devices = backend, devices
        self._children: list[_Child] = []

    def run(self, stop: threading.Event) -> None:
        """Until `stop` is set, or the model turns out not to load."""
        self._sweep_scratch()
        try:
            self._children += (_Child(self._backend, device, self._devices) for device in self._devices)
            checked = time.monotonic()
            while not stop.wait(0.1):
                try:
                    self._children = [self._keep_alive(child) for child in self._children]
                    if time.monotonic() - checked > self._backend.settings.beat_seconds:
                        checked = time.monotonic()
                        self._kill_hung()
                except ModelError:
                    raise
                except Exception as error:  # the database or the disk may come back
                    log.warning("Cannot supervise for now: %s", str(error).partition("\n")[0])
                    stop.wait(1)
        finally:
            for child in self._children:
                child.process.kill()
            for child in self._children:
                self._bury(child, blame=None)

    def _keep_alive(self, child: _Child) -> _Child:
        status = child.process.poll()
        if status is None:
            return child
        if status == CANNOT_START:
            raise ModelError(f"the worker on {child.device} could not start, for the reason above")
        cause = "hung on one step" if child.hung else f"died ({_describe(status)})"
        started = self._backend.workers.state(child.id) in ("ready", "failing")
        failed_starts = 0 if started else child.failed_starts + 1
        self._bury(child, blame=None if status == -signal.SIGTERM else cause)
        if failed_starts >= _MAX_FAILED_STARTS:
            raise ModelError(
                f"the worker on {child.device} {cause} while loading, {failed_starts} times. Out of memory?"
            )
        log.warning("The worker on %s %s; starting another.", child.device, cause)
        return _Child(self._backend, child.device, self._devices, failed_starts)

    def _bury(self, child: _Child, blame: str | None) -> None:
        """Its job goes back at once: there is no need to wait for the lease."""
        child.process.wait()
        with suppress(BrokenPipeError):
            child.pipe.close()
        shutil.rmtree(child.scratch, ignore_errors=True)
        if blame:
            self._backend.jobs.recover(child.id, blame)
        else:
            self._backend.jobs.hand_back(child.id)
        self._backend.workers.beat(child.id, "gone")

    def _kill_hung(self) -> None:
        stalled = self._backend.jobs.stalled(self._backend.settings.step_timeout_seconds)
        for child in self._children:
            if child.id in stalled:
                child.hung = True
                child.process.kill()

    def _sweep_scratch(self) -> None:
        """Remove what workers left when their supervisor was killed with them."""
        alive = {worker.id for worker in self._backend.workers.alive()}
        for folder in self._backend.settings.data_dir.glob("scratch/worker_*"):
            with suppress(OSError):
                if folder.name not in alive and folder.stat().st_mtime < time.time() - 600:
                    shutil.rmtree(folder)


def _describe(status: int) -> str:
    return signal.Signals(-status).name if status < 0 else f"exit status {status}"
