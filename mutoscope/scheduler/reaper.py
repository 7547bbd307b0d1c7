"""Housekeeping that any number of processes may run at once."""

import logging
import threading
import time
from collections.abc import Callable

from mutoscope.models.hub import first_line
from mutoscope.scheduler.backend import Backend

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
    every(backend.settings.beat_seconds, Sweeper(backend).sweep)


class Sweeper:
    """Removes files that nobody needs."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._tidied_until: float | None = None

    def sweep(self) -> None:
        jobs = self._backend.jobs
        storage = self._backend.storage
        retention = self._backend.settings.retention_seconds
        if retention:
            for job in jobs.expire(retention):
                storage.remove(job.id)
        # A record goes only after its files, so that a crash between the two leaves nothing behind for good.
        for job in jobs.deleted():
            storage.remove(job.id)
            jobs.forget(job)
        # A worker tidies up after its own job, but not if it has died.
        for job in jobs.given_up(self._tidied_until):
            storage.remove_leftovers(job)
            self._tidied_until = job.completed_at
