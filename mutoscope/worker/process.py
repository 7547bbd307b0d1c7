"""A worker process: load the model once, then answer Celery's wake-ups. The supervisor starts it.

It reads one line of JSON, its orders, from standard input. When that pipe closes, the supervisor is gone.
"""

import json
import logging
import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from mutoscope.errors import ModelError, RenderError, RequestError
from mutoscope.logs import start_logging
from mutoscope.models.lookup import find_model
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.bell import WAKE, queue_name
from mutoscope.scheduler.jobs import Job
from mutoscope.scheduler.reaper import every
from mutoscope.scheduler.workers import State
from mutoscope.settings import Settings

if TYPE_CHECKING:
    from mutoscope.engine import Engine

log = logging.getLogger("mutoscope.worker")
CANNOT_START = 3  # the exit status that tells the supervisor not to try again


class Worker:
    def __init__(self, backend: Backend, worker_id: str, scratch: Path) -> None:
        self._backend, self._id, self._scratch = backend, worker_id, scratch
        self._state: State = "loading"
        self._job: Job | None = None
        self._claiming = threading.Lock()

    def run(self, device: str) -> None:
        backend, settings = self._backend, self._backend.settings
        spec = find_model(str(settings.model))
        backend.workers.add(self._id, os.getpid(), device, spec)
        threading.Thread(target=self._die_with_supervisor, daemon=True).start()
        every(settings.beat_seconds, self.heartbeat)

        from mutoscope.engine import Engine

        # Only this worker's GPU is visible, so it is always the first.
        engine = Engine.load(settings.model, device=device.partition(":")[0], **settings.loading())

        @backend.celery.task(name=WAKE)
        def wake() -> None:
            self._drain(engine)

        consumer = backend.celery.WorkController(
            hostname=self._id,
            queues=[queue_name(spec.name)],
            pool_cls="threads",
            concurrency=1,
            without_mingle=True,
            without_gossip=True,
            without_heartbeat=True,
        )
        self._state = "ready"
        self.heartbeat()
        log.info("%s is ready on %s", spec.name, device)
        backend.bell.ring(spec.name)
        consumer.start()

    def heartbeat(self) -> None:
        self._backend.workers.beat(self._id, self._state)
        if job := self._job:
            self._backend.jobs.renew(job)

    def _drain(self, engine: "Engine") -> None:
        from mutoscope.worker.attempt import Attempt

        while True:
            with self._claiming:
                self._job = self._backend.jobs.claim(engine.model, self._id)
            if self._job is None:
                return
            try:
                Attempt(self._backend, engine, self._job, self._scratch).run()
            finally:
                self._job = None  # if its end could not be written, the lease runs out and it is tried again

    def _die_with_supervisor(self) -> None:
        try:
            while os.read(sys.stdin.fileno(), 1):
                pass
            self._claiming.acquire()
            self._backend.workers.beat(self._id, "gone")
            self._backend.jobs.hand_back(self._id)
        finally:
            os._exit(0)


def main() -> None:
    start_logging(server=True)
    orders = json.loads(sys.stdin.readline())
    try:
        Worker(Backend(Settings(**orders["settings"])), orders["id"], Path(orders["scratch"])).run(orders["device"])
    except (ModelError, RequestError, RenderError) as error:
        log.error("%s", error)
        sys.exit(CANNOT_START)


if __name__ == "__main__":
    main()
