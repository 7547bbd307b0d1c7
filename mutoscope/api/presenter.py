"""From a job's row to its video object, with its place in the queue and how long it has left."""

import math
import statistics
import time
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy.exc import SQLAlchemyError

from mutoscope.objects import VideoObject
from mutoscope.request import rough_work
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.jobs import Job

_FRESH = 2.0  # seconds for which a model's pace is reused


class _Pace(NamedTuple):
    per_work: float  # seconds
    per_job: float
    workers: int


class Presenter:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._paces: dict[str, tuple[float, _Pace | None]] = {}

    def __call__(self, job: Job, position: int | None = None) -> VideoObject:
        retention, eta = self._backend.settings.retention_seconds, None
        with suppress(SQLAlchemyError):  # a job that is committed is never answered with an error
            position = (position or self._backend.jobs.position(job)) if job.status == "queued" else None
            eta = None if job.completed_at or job.stream else self._eta(job, position)
        return VideoObject(
            **{name: getattr(job, name) for name in ("id", "status", "progress", "model", "error", "stage", "report")},
            prompt=job.request["prompt"],
            seed=job.request["seed"],
            size=job.output["size"],
            seconds=f"{job.output['seconds']:.10g}",
            created_at=int(job.created_at),
            completed_at=job.completed_at and int(job.completed_at),
            expires_at=int(job.completed_at + retention) if job.completed_at and retention else None,
            queue_position=position,
            eta_seconds=None if eta is None else round(eta, 1),
        )

    def _eta(self, job: Job, position: int | None) -> float | None:
        if position is None and job.progress >= 5:
            return (job.stepped_at - job.started_at) * (100 - job.progress) / job.progress
        if (pace := self._pace(job.model)) is None:
            return None
        # The jobs that run now are taken to be half done.
        turns = 0 if position is None else 0.5 + math.floor((position - 1) / pace.workers)
        return turns * pace.per_job + pace.per_work * rough_work(job.request)

    def _pace(self, model: str) -> _Pace | None:
        when, pace = self._paces.get(model, (0.0, None))
        if pace is None or time.monotonic() - when > _FRESH:
            recent = [
                (job.completed_at - job.started_at, rough_work(job.request)) for job in self._backend.jobs.recent(model)
            ]
            if recent:
                workers = sum(w.model == model and w.state == "ready" for w in self._backend.workers.alive())
                seconds, work = (statistics.mean(column) for column in zip(*recent, strict=True))
                pace = _Pace(seconds / work, seconds, max(1, workers))
                self._paces[model] = time.monotonic(), pace
        return pace
