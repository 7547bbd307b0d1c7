"""From a job's row to its video object, with its place in the queue and how long it has left."""

import statistics
import time
from contextlib import suppress
from typing import Any, NamedTuple, cast

from sqlalchemy.exc import SQLAlchemyError

from mutoscope.objects import JobError, VideoObject
from mutoscope.request import rough_work
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.records import Job

_PACE_KEPT_SECONDS = 2.0


class _Pace(NamedTuple):
    seconds_per_work: float
    seconds_per_job: float
    workers: int
    measured_at: float


class Presenter:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._paces: dict[str, _Pace] = {}  # by model

    def __call__(self, job: Job, position: int | None = None) -> VideoObject:
        """`position` is the job's place in the queue, where the caller knows it already."""
        eta = None
        with suppress(SQLAlchemyError):  # a job that is committed is never answered with an error
            if job.status == "queued" and position is None:
                position = self._backend.jobs.position(job)
            eta = self._eta(job, position)
        return VideoObject(
            id=job.id,
            status=cast(Any, job.status),  # no deleted job is shown
            progress=job.progress,
            created_at=int(job.created_at),
            completed_at=int(job.completed_at) if job.completed_at else None,
            expires_at=self._expiry(job),
            model=job.model,
            prompt=job.request["prompt"],
            size=job.output["size"],
            seconds=f"{job.output['seconds']:.10g}",
            error=JobError(**job.error) if job.error else None,
            seed=job.request["seed"],
            stage=job.stage,
            queue_position=position,
            eta_seconds=None if eta is None else round(eta, 1),
            report=job.report,
        )

    def _expiry(self, job: Job) -> int | None:
        retention = self._backend.settings.retention_seconds
        if job.completed_at and retention:
            return int(job.completed_at + retention)
        return None

    def _eta(self, job: Job, position: int | None) -> float | None:
        if job.completed_at or job.stream:
            return None
        if job.progress >= 5 and job.started_at and job.stepped_at:
            return (job.stepped_at - job.started_at) * (100 - job.progress) / job.progress
        pace = self._pace(job.model)
        if pace is None:
            return None
        own_seconds = pace.seconds_per_work * rough_work(job.request)
        if position is None:
            return own_seconds
        turns = 0.5 + (position - 1) // pace.workers  # the jobs that run now are taken to be half done
        return turns * pace.seconds_per_job + own_seconds

    def _pace(self, model: str) -> _Pace | None:
        pace = self._paces.get(model)
        if pace is None or time.monotonic() - pace.measured_at > _PACE_KEPT_SECONDS:
            recent = self._backend.jobs.recent(model)
            if recent:
                self._paces[model] = self._measure(model, recent)
        return self._paces.get(model)

    def _measure(self, model: str, recent: list[Job]) -> _Pace:
        seconds = statistics.mean(job.run_seconds for job in recent)
        work = statistics.mean(rough_work(job.request) for job in recent)
        workers = [worker for worker in self._backend.workers.alive() if worker.model == model]
        ready = [worker for worker in workers if worker.state == "ready"]
        return _Pace(seconds / work, seconds, max(1, len(ready)), time.monotonic())
