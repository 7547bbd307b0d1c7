"""Housekeeping that any number of processes may run at once."""

import logging
import threading
import time
from collections.abc import Callable

from mutoscope.models.hub import first_line
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.sweeper import Sweeper

log = logging.getLogger(__name__)


def every(seconds: float, chore: Callable[[], None]) -> None:
    """Run a chore on a thread for the life of the process, whatever it raises."""

    def loop() -> None:
        while True:
            try:
                chore()
            except Exception as error:
                log.warning("%s failed, and will be tried again: %s", chore.__name__, first_line(error))
            time.sleep(seconds)

    threading.Thread(target=loop, name=chore.__name__, daemon=True).start()


def start_reaper(backend: Backend) -> None:
    def reap() -> None:
        backend.jobs.recover_expired()
        ready = [worker for worker in backend.workers.alive() if worker.state == "ready"]
        for model in {worker.model for worker in ready if worker.video_id is None}:
            if backend.jobs.waiting(model):
                backend.bell.ring(model)

    every(backend.settings.beat_seconds, reap)
    sweeper = Sweeper(backend)
    every(backend.settings.beat_seconds, sweeper.sweep)
    every(backend.settings.lease_seconds, sweeper.sweep_orphans)
