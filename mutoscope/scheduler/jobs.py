"""The job table. Every transition is one statement, and a worker's writes need its claim's token."""

import re
import secrets
from typing import Any

import sqlalchemy as sa

from mutoscope.request import ResolvedRequest
from mutoscope.scheduler.database import Database, Now, jobs

Job = Any  # a row of `jobs`
_RUNNING = jobs.c.status == "in_progress"
_QUEUED = jobs.c.status == "queued"


def new_id() -> str:
    return f"video_{secrets.token_hex(12)}"


class Jobs:
    def __init__(self, database: Database, lease: float, max_attempts: int) -> None:
        self._db, self._lease, self._max_attempts = database, lease, max_attempts

    def add(self, job_id: str, request: ResolvedRequest) -> Job:
        values = {"id": job_id, "model": request.model, "request": request._settings(), "rank": -request.priority}
        return self._db.row(jobs.insert().values(**values, status="queued", created_at=Now()).returning(jobs))

    def get(self, job_id: str) -> Job | None:
        if not re.fullmatch("video_[0-9a-f]{24}", job_id):
            return None
        return self._db.row(jobs.select().where(jobs.c.id == job_id))

    def page(self, after: Job | None, limit: int, ascending: bool) -> list[Job]:
        query = jobs.select().order_by(jobs.c.seq if ascending else jobs.c.seq.desc()).limit(limit)
        if after:
            query = query.where(jobs.c.seq > after.seq if ascending else jobs.c.seq < after.seq)
        return self._db.rows(query)

    def position(self, job: Job) -> int:
        """1 for the job that is next."""
        ahead = sa.tuple_(jobs.c.rank, jobs.c.seq) < (job.rank, job.seq)
        return 1 + self._db.row(sa.select(sa.func.count()).where(_QUEUED, jobs.c.model == job.model, ahead))[0]

    def waiting(self, model: str) -> bool:
        return self._db.row(sa.select(jobs.c.seq).where(_QUEUED, jobs.c.model == model).limit(1)) is not None

    def claim(self, model: str, worker_id: str) -> Job | None:
        queue = jobs.alias()
        best = (
            sa.select(queue.c.seq)
            .where(queue.c.status == "queued", queue.c.model == model)
            .order_by(queue.c.rank, queue.c.seq)
            .limit(1)
            .with_for_update(skip_locked=True)
        )
        claimed = self._update(
            (jobs.c.seq == best.scalar_subquery()) & _QUEUED,
            status="in_progress",
            worker_id=worker_id,
            token=jobs.c.token + 1,
            attempts=jobs.c.attempts + 1,
            lease_until=Now() + self._lease,
            started_at=Now(),
            stepped_at=Now(),
        )
        return next(iter(claimed), None)

    def renew(self, job: Job) -> bool:
        """Like the next three, false if the claim no longer holds."""
        return self._fenced(job, lease_until=Now() + self._lease)

    def advance(self, job: Job, stage: str, progress: int) -> bool:
        return self._fenced(job, stage=stage, progress=progress, stepped_at=Now(), lease_until=Now() + self._lease)

    def complete(self, job: Job, report: dict[str, Any]) -> bool:
        return self._fenced(job, status="completed", stage=None, progress=100, report=report, completed_at=Now())

    def fail(self, job: Job, code: str, message: str) -> bool:
        return self._fenced(job, **_failure(code, message))

    def hand_back(self, worker_id: str) -> None:
        """Requeue a stopping worker's job, at no cost to its attempts."""
        self._requeue(jobs.c.worker_id == worker_id, attempts=jobs.c.attempts - 1)

    def recover(self, worker_id: str, cause: str) -> None:
        """Requeue a dead worker's job, or fail it if it is out of attempts."""
        self._retry(jobs.c.worker_id == worker_id, cause)

    def recover_expired(self) -> None:
        expired = jobs.c.lease_until < Now()
        if self._db.row(sa.select(jobs.c.seq).where(_RUNNING, expired).limit(1)):
            self._retry(expired, "stopped answering")

    def stalled(self, seconds: float) -> set[str]:
        """Workers whose job has not advanced for so long."""
        query = sa.select(jobs.c.worker_id).where(_RUNNING, jobs.c.stepped_at < Now() - seconds)
        return {row.worker_id for row in self._db.rows(query)}

    def _retry(self, which: Any, cause: str) -> None:
        spent = jobs.c.attempts >= self._max_attempts
        message = f"gave up after {self._max_attempts} attempts: the last worker {cause}"
        self._update(_RUNNING & which & spent, **_failure("worker_lost", message))
        self._requeue(which & ~spent)

    def _requeue(self, which: Any, **values: Any) -> None:
        self._update(_RUNNING & which, status="queued", stage=None, progress=0, worker_id=None, **values)

    def _fenced(self, job: Job, **values: Any) -> bool:
        return bool(self._update(_RUNNING & (jobs.c.seq == job.seq) & (jobs.c.token == job.token), **values))

    def _update(self, which: Any, **values: Any) -> list[Job]:
        return self._db.rows(jobs.update().where(which).values(**values).returning(jobs))


def _failure(code: str, message: str) -> dict[str, Any]:
    return {"status": "failed", "stage": None, "error": {"code": code, "message": message}, "completed_at": Now()}
