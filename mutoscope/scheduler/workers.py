"""The table of workers: who is alive, with which model."""

import socket
from dataclasses import asdict

import sqlalchemy as sa

from mutoscope.models.lookup import known_model
from mutoscope.models.spec import ModelSpec, spec_from_json
from mutoscope.scheduler.database import Database, Now, jobs, workers
from mutoscope.scheduler.records import LiveWorker, WorkerState

_ROW_KEPT_SECONDS = 7 * 86400
_MODEL_KEPT_SECONDS = 3600


class Workers:
    def __init__(self, database: Database, lease: float) -> None:
        self._db = database
        self._lease = lease

    def add(self, worker_id: str, pid: int, device: str, spec: ModelSpec) -> None:
        self._db.rows(workers.delete().where(workers.c.alive_until < Now() - _ROW_KEPT_SECONDS))
        insert = workers.insert().values(
            id=worker_id,
            host=socket.gethostname(),
            pid=pid,
            device=device,
            model=spec.name,
            spec=asdict(spec),
            state="loading",
            alive_until=Now() + self._lease,
        )
        self._db.rows(insert)

    def beat(self, worker_id: str, state: WorkerState) -> None:
        update = workers.update().where(workers.c.id == worker_id, workers.c.state != "gone")
        self._db.rows(update.values(state=state, alive_until=Now() + self._lease))

    def alive(self) -> list[LiveWorker]:
        running = (jobs.c.status == "in_progress") & (jobs.c.worker_id == workers.c.id)
        query = (
            sa.select(*workers.c["id", "host", "pid", "device", "model", "state"], jobs.c.id.label("video_id"))
            .outerjoin(jobs, running)
            .where(workers.c.state != "gone", workers.c.alive_until > Now())
            .order_by(workers.c.id)
        )
        return [LiveWorker(**row._asdict()) for row in self._db.rows(query)]

    def models(self) -> list[ModelSpec]:
        """Of the workers that are alive or lately were, so that jobs are taken while they restart."""
        query = (
            sa.select(workers.c.model, workers.c.spec)
            .where(workers.c.alive_until > Now() - _MODEL_KEPT_SECONDS)
            .order_by(workers.c.alive_until)
        )
        specs = {row.model: row.spec for row in self._db.rows(query)}
        return [known_model(name) or spec_from_json(specs[name]) for name in sorted(specs)]
