"""The table of workers: who is alive, with which model."""

import socket
from dataclasses import asdict
from typing import Any, Literal

import sqlalchemy as sa

from mutoscope.models.lookup import known_model
from mutoscope.models.spec import ModelSpec, spec_from_json
from mutoscope.scheduler.database import Database, Now, jobs, workers

State = Literal["loading", "ready", "failing", "gone"]
_REMEMBERED = 7 * 86400
_AWAY = 3600


class Workers:
    def __init__(self, database: Database, lease: float) -> None:
        self._db, self._lease = database, lease

    def add(self, worker_id: str, pid: int, device: str, spec: ModelSpec) -> None:
        self._db.rows(workers.delete().where(workers.c.alive_until < Now() - _REMEMBERED))
        who = {"id": worker_id, "host": socket.gethostname(), "pid": pid, "device": device, "model": spec.name}
        self._db.rows(
            workers.insert().values(**who, spec=asdict(spec), state="loading", alive_until=Now() + self._lease)
        )

    def beat(self, worker_id: str, state: State) -> None:
        here = (workers.c.id == worker_id) & (workers.c.state != "gone")
        self._db.rows(workers.update().where(here).values(state=state, alive_until=Now() + self._lease))

    def alive(self) -> list[Any]:
        """Each with the `video_id` that it is rendering, if any."""
        running = (jobs.c.status == "in_progress") & (jobs.c.worker_id == workers.c.id)
        query = sa.select(workers, jobs.c.id.label("video_id")).outerjoin(jobs, running)
        return self._db.rows(
            query.where(workers.c.state != "gone", workers.c.alive_until > Now()).order_by(workers.c.id)
        )

    def models(self) -> list[ModelSpec]:
        """Of the workers that are alive or lately were, so that jobs are taken while they restart."""
        query = sa.select(workers.c.model, workers.c.spec).where(workers.c.alive_until > Now() - _AWAY)
        specs = {row.model: row.spec for row in self._db.rows(query.order_by(workers.c.alive_until))}
        return [known_model(name) or spec_from_json(specs[name]) for name in sorted(specs)]

    def state(self, worker_id: str) -> State | None:
        row = self._db.row(sa.select(workers.c.state).where(workers.c.id == worker_id))
        return row and row.state
