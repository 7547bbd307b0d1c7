"""A worker process: load the model once, then answer Celery's wake-ups. The supervisor starts it.

It reads one line of JSON, its orders, from standard input. When that pipe closes, the supervisor is gone.
"""

import json
import logging
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from mutoscope.errors import ModelError, RenderError, RequestError
from mutoscope.logs import start_logging
from mutoscope.models.lookup import find_model
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.bell import WAKE, queue_for
from mutoscope.scheduler.jobs import Job
from mutoscope.scheduler.reaper import every
from mutoscope.scheduler.workers import State
from mutoscope.settings import Settings

if TYPE_CHECKING:
    from mutoscope.engine import Engine
    from mutoscope.worker.health import Health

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
        from mutoscope.worker.health import Health

        # One thread makes every torch call. A second would start a second OpenMP team, and both would slow down.
        renderer = ThreadPoolExecutor(1)
        # Only this worker's GPU is visible, so it is always the first.
        engine = renderer.submit(
            Engine.load, settings.model, device=device.partition(":")[0], **settings.loading()
        ).result()
        health = Health(engine, backend.storage, self._scratch)
        if spec.causal:
            renderer.submit(health.works).result()  # as a warm-up, for the first viewer's first frame

        @backend.celery.task(name=WAKE)
        def wake() -> None:
            renderer.submit(self._drain, engine, health).result()

        consumer = backend.celery.WorkController(
            hostname=self._id,
            queues=[queue_for(backend.celery, spec.name).name],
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

    def _drain(self, engine: "Engine", health: "Health") -> None:
        from mutoscope.worker.attempt import Attempt

        while True:
            with self._claiming:
                self._job = job = self._backend.jobs.claim(engine.model, self._id)
            if job is None:
                return
            try:
                attempt = Attempt(self._backend, engine, job, self._scratch)
                failure = attempt.run()
                resting = failure is not None and self._failed(job, *failure, health)
                health.failures *= failure is not None
                attempt.tidy()
            finally:
                self._job = None  # if its end could not be written, the lease runs out and it is tried again
            if resting:
                self._rest(engine.model, health)

    def _failed(self, job: Job, code: str, message: str, health: "Health") -> bool:
        """Record a failure, and say whether this worker is to blame."""
        from mutoscope.worker.health import NOT_ITS_FAULT

        if "CUDA error" in message:  # the context is ruined; the supervisor starts afresh and requeues the job
            log.error("%s: %s", job.id, message)
            os._exit(1)
        peers = [w for w in self._backend.workers.alive() if w.model == job.model and w.id != self._id]
        alone = all(peer.state == "failing" for peer in peers)
        resting = code not in NOT_ITS_FAULT and health.should_rest(alone)
        if resting:
            self._state = "failing"
            self.heartbeat()
        if resting and not alone:
            self._backend.jobs.recover(self._id, f"failed: {message}")
        else:
            self._backend.jobs.fail(job, code, message)
        return resting

    def _rest(self, model: str, health: "Health") -> None:
        """Inside the Celery task, so that no wake-up comes here meanwhile."""
        seconds = self._backend.settings.cool_off_seconds
        log.error("This worker takes no more jobs until it passes its check, which it tries every %g s.", seconds)
        self._backend.bell.ring(model)
        time.sleep(seconds)
        while not health.works():
            time.sleep(seconds)
        self._state = "ready"
        log.info("This worker passes its check, and takes jobs again.")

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
