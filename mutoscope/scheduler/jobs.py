"""The job table. Every transition is one statement, and a worker's writes need its claim's token."""

import logging
import re
import secrets
from typing import Any

import sqlalchemy as sa

from mutoscope.request import ResolvedRequest
from mutoscope.scheduler.database import Database, Now, jobs
from mutoscope.scheduler.tallies import Tallies

log = logging.getLogger(__name__)
Job = Any  # a row of `jobs`
_RUNNING = jobs.c.status == "in_progress"
_QUEUED = jobs.c.status == "queued"
_ENDED = jobs.c.status.in_(["completed", "failed", "cancelled"])
_DELETED = jobs.c.status == "deleted"  # hidden, and kept only until its files are surely gone


def _queued(*conditions: Any) -> Any:
    return (
        sa.select(sa.func.count()).where(_QUEUED, jobs.c.model == sa.bindparam("model"), *conditions).scalar_subquery()
    )


# Plain ranges of one index, which both databases count far faster than a comparison of pairs.
_RANK = sa.bindparam("rank", type_=sa.Integer)
_AHEAD = sa.select(_queued(jobs.c.rank < _RANK) + _queued(jobs.c.rank == _RANK, jobs.c.seq < sa.bindparam("seq")))
_DEPTH = sa.select(_queued(jobs.c.rank <= _RANK), _queued(jobs.c.rank > _RANK))


def new_id() -> str:
    return f"video_{secrets.token_hex(12)}"


def describe_output(size: tuple[int, int], frames: int, seconds: float) -> dict[str, Any]:
    return {"size": "{}x{}".format(*size), "frames": frames, "seconds": seconds}


class Jobs:
    def __init__(self, database: Database, lease: float, max_attempts: int) -> None:
        self._db, self._lease, self._max_attempts = database, lease, max_attempts
        self.tallies = Tallies(database)

    def add(self, job_id: str, request: ResolvedRequest, **columns: Any) -> Job:
        output = describe_output((request.width, request.height), request.num_frames, request.seconds)
        values = {"model": request.model, "request": request._settings(), "rank": -request.priority, "output": output}
        insert = jobs.insert().values(id=job_id, status="queued", created_at=Now(), **values | columns)
        return self._db.row(insert.returning(jobs))

    def get(self, job_id: str, deleted_too: bool = False) -> Job | None:
        if not re.fullmatch("video_[0-9a-f]{24}", job_id):
            return None
        job = self._db.row(jobs.select().where(jobs.c.id == job_id))
        return job if job and (deleted_too or job.status != "deleted") else None

    def by_key(self, idempotency_key: str) -> Job | None:
        return self._db.row(jobs.select().where(jobs.c.idempotency_key == idempotency_key))

    def page(self, after: Job | None, limit: int, ascending: bool, status: str | None = None) -> list[Job]:
        query = jobs.select().where(jobs.c.status == status if status else ~_DELETED)
        query = query.order_by(jobs.c.seq if ascending else jobs.c.seq.desc()).limit(limit)
        if after:
            query = query.where(jobs.c.seq > after.seq if ascending else jobs.c.seq < after.seq)
        return self._db.rows(query)

    def position(self, job: Job) -> int:
        """1 for the job that is next."""
        return 1 + self._db.row(_AHEAD, {"model": job.model, "rank": job.rank, "seq": job.seq})[0]

    def depth(self, model: str, priority: int) -> tuple[int, int]:
        """How many queued jobs a new one would stand behind, and how many it would pass."""
        return tuple(self._db.row(_DEPTH, {"model": model, "rank": -priority}))

    def queues(self) -> list[Any]:
        """For each model: its name, how many jobs wait, and the oldest one's age."""
        query = sa.select(jobs.c.model, sa.func.count(), Now() - sa.func.min(jobs.c.created_at))
        return self._db.rows(query.where(_QUEUED).group_by(jobs.c.model))

    def recent(self, model: str) -> list[Job]:
        query = jobs.select().where(jobs.c.status == "completed", jobs.c.model == model, jobs.c.stream.is_(None))
        return self._db.rows(query.order_by(jobs.c.completed_at.desc()).limit(20))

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

    def complete(self, job: Job, report: dict[str, Any], **columns: Any) -> bool:
        return self._fenced(job, **_ending("completed"), progress=100, report=report, **columns)

    def fail(self, job: Job, code: str, message: str) -> bool:
        return self._fenced(job, **_failure(code, message))

    def cancel(self, job_id: str) -> None:
        """Its worker finds out at its next write."""
        self._update((jobs.c.id == job_id) & (_QUEUED | _RUNNING), **_ending("cancelled"))

    def delete(self, job_id: str) -> None:
        self.cancel(job_id)
        self._hide(jobs.c.id == job_id)

    def expire(self, retention: float) -> list[Job]:
        """Delete some of the jobs that ended so long ago, and return them."""
        old = self._db.rows(sa.select(jobs.c.seq).where(_ENDED, jobs.c.completed_at < Now() - retention).limit(200))
        return self._hide(jobs.c.seq.in_([row.seq for row in old])) if old else []

    def deleted(self) -> list[Job]:
        """Those deleted so long ago that no worker still writes their files."""
        return self._db.rows(jobs.select().where(_DELETED, jobs.c.completed_at < Now() - self._lease).limit(200))

    def forget(self, job: Job) -> None:
        self._db.rows(jobs.delete().where(jobs.c.seq == job.seq, _DELETED))

    def _hide(self, which: Any) -> list[Job]:
        blank = dict.fromkeys(["report", "error", "origin", "stream", "idempotency_key"])
        return self._update(which & _ENDED, **_ending("deleted"), request={}, **blank)

    def hand_back(self, worker_id: str) -> None:
        """Requeue a stopping worker's job, at no cost to its attempts."""
        self._requeue(jobs.c.worker_id == worker_id, "was stopped", attempts=jobs.c.attempts - 1)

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
        self._requeue(which & ~spent, cause)

    def _requeue(self, which: Any, cause: str, **values: Any) -> None:
        live = jobs.c.stream.is_not(None)  # a stream cannot begin again
        self._update(_RUNNING & which & live, **_failure("worker_lost", f"the stream's worker {cause}"))
        self._update(_RUNNING & which & ~live, status="queued", stage=None, progress=0, worker_id=None, **values)

    def _fenced(self, job: Job, **values: Any) -> bool:
        return bool(self._update(_RUNNING & (jobs.c.seq == job.seq) & (jobs.c.token == job.token), **values))

    def _update(self, which: Any, **values: Any) -> list[Job]:
        changed = self._db.rows(jobs.update().where(which).values(**values).returning(jobs))
        for job in changed:
            if job.status in ("completed", "failed", "cancelled"):
                log.info("%s %s%s", job.id, job.status, f": {job.error['message']}" if job.error else "")
                self.tallies.ended(job)
        return changed


def _ending(status: str) -> dict[str, Any]:
    return {"status": status, "stage": None, "completed_at": Now()}


def _failure(code: str, message: str) -> dict[str, Any]:
    return {**_ending("failed"), "error": {"code": code, "message": message}}
