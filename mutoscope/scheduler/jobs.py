"""The job table. Every transition is one statement, and a worker's writes need its claim's token."""

import logging
import re
import secrets
from typing import Any

import sqlalchemy as sa

from mutoscope.request import ResolvedRequest
from mutoscope.scheduler.database import Database, Now, jobs
from mutoscope.scheduler.records import Job, ModelQueue
from mutoscope.scheduler.tallies import Tallies

log = logging.getLogger(__name__)
Condition = sa.ColumnElement[bool]
_ENDINGS = ("completed", "failed", "cancelled")
_RUNNING = jobs.c.status == "in_progress"
_QUEUED = jobs.c.status == "queued"
_ENDED = jobs.c.status.in_(_ENDINGS)
_DELETED = jobs.c.status == "deleted"  # hidden, and kept only until its files are surely gone
_SWEPT_AT_ONCE = 200
_RESERVED_SECONDS = 3600


def _count_queued(*conditions: Condition) -> sa.ScalarSelect[int]:
    same_model = jobs.c.model == sa.bindparam("model")
    return sa.select(sa.func.count()).where(_QUEUED, same_model, *conditions).scalar_subquery()


# Plain ranges of one index, which both databases count far faster than a comparison of pairs.
_RANK = sa.bindparam("rank", type_=sa.Integer)
_MORE_URGENT = _count_queued(jobs.c.rank < _RANK)
_AS_URGENT_AND_OLDER = _count_queued(jobs.c.rank == _RANK, jobs.c.seq < sa.bindparam("seq"))
_AHEAD = sa.select(_MORE_URGENT + _AS_URGENT_AND_OLDER)
_DEPTH = sa.select(_count_queued(jobs.c.rank <= _RANK), _count_queued(jobs.c.rank > _RANK))


def new_id() -> str:
    return f"video_{secrets.token_hex(12)}"


def describe_output(size: tuple[int, int], frames: int, seconds: float) -> dict[str, Any]:
    return {"size": "{}x{}".format(*size), "frames": frames, "seconds": seconds}


class Jobs:
    def __init__(self, database: Database, lease: float, max_attempts: int) -> None:
        self.tallies = Tallies(database)
        self._db = database
        self._lease = lease
        self._max_attempts = max_attempts

    def reserve(self, job_id: str) -> None:
        """Before a job's uploads are stored. It counts as deleted, so they are swept if the job never follows."""
        blank = {"model": "", "request": {}, "rank": 0, "output": {}}
        times = {"created_at": Now(), "completed_at": Now() + _RESERVED_SECONDS}
        self._db.rows(jobs.insert().values(id=job_id, status="deleted", **blank, **times))

    def add(self, job_id: str, request: ResolvedRequest, reserved: bool = False, **columns: Any) -> Job:
        values = {
            "model": request.model,
            "request": request._settings(),
            "rank": -request.priority,
            "output": describe_output((request.width, request.height), request.num_frames, request.seconds),
            **columns,
        }
        values |= {"id": job_id, "status": "queued", "created_at": Now(), "completed_at": None}
        write = jobs.update().where(jobs.c.id == job_id, _DELETED) if reserved else jobs.insert()
        job = self._first(write.values(**values).returning(jobs))
        if job is None:
            raise TimeoutError(f"storing the uploads of {job_id} took over {_RESERVED_SECONDS} s")
        return job

    def get(self, job_id: str, deleted_too: bool = False) -> Job | None:
        if not re.fullmatch("video_[0-9a-f]{24}", job_id):
            return None
        job = self._first(jobs.select().where(jobs.c.id == job_id))
        if job and job.status == "deleted" and not deleted_too:
            return None
        return job

    def by_key(self, idempotency_key: str) -> Job | None:
        return self._first(jobs.select().where(jobs.c.idempotency_key == idempotency_key))

    def page(self, after: Job | None, limit: int, ascending: bool, status: str | None = None) -> list[Job]:
        shown = jobs.c.status == status if status else ~_DELETED
        order = jobs.c.seq.asc() if ascending else jobs.c.seq.desc()
        query = jobs.select().where(shown).order_by(order).limit(limit)
        if after and ascending:
            query = query.where(jobs.c.seq > after.seq)
        elif after:
            query = query.where(jobs.c.seq < after.seq)
        return self._all(query)

    def position(self, job: Job) -> int:
        """1 for the job that is next."""
        return 1 + self._db.row(_AHEAD, {"model": job.model, "rank": job.rank, "seq": job.seq})[0]

    def depth(self, model: str, priority: int) -> tuple[int, int]:
        """How many queued jobs a new one would stand behind, and how many it would pass."""
        return tuple(self._db.row(_DEPTH, {"model": model, "rank": -priority}))

    def queues(self) -> list[ModelQueue]:
        oldest = Now() - sa.func.min(jobs.c.created_at)
        query = sa.select(jobs.c.model, sa.func.count(), oldest).where(_QUEUED).group_by(jobs.c.model)
        return [ModelQueue(*row) for row in self._db.rows(query)]

    def recent(self, model: str) -> list[Job]:
        """The last jobs that were completed, streams aside."""
        query = jobs.select().where(jobs.c.status == "completed", jobs.c.model == model, jobs.c.stream.is_(None))
        return self._all(query.order_by(jobs.c.completed_at.desc()).limit(20))

    def running(self, model: str) -> list[Job]:
        return self._all(jobs.select().where(_RUNNING, jobs.c.model == model))

    def next_up(self, model: str, limit: int) -> list[Job]:
        """Queued jobs, in the order of their claims."""
        query = jobs.select().where(_QUEUED, jobs.c.model == model)
        return self._all(query.order_by(jobs.c.rank, jobs.c.seq).limit(limit))

    def waiting(self, model: str) -> bool:
        return self._exists(_QUEUED & (jobs.c.model == model))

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
        query = sa.select(jobs.c.seq).where(_ENDED, jobs.c.completed_at < Now() - retention)
        old = [row.seq for row in self._db.rows(query.limit(_SWEPT_AT_ONCE))]
        if not old:
            return []
        return self._hide(jobs.c.seq.in_(old))

    def deleted(self) -> list[Job]:
        """Those deleted so long ago that no worker still writes their files."""
        query = jobs.select().where(_DELETED, jobs.c.completed_at < Now() - self._lease)
        return self._all(query.limit(_SWEPT_AT_ONCE))

    def given_up(self, after: float | None) -> list[Job]:
        """Jobs that began, and failed or were cancelled after that time, or in the last day. The oldest come first."""
        since = Now() - 86400 if after is None else after
        query = jobs.select().where(
            jobs.c.status.in_(["failed", "cancelled"]),
            jobs.c.token > 0,
            jobs.c.completed_at > since,
            jobs.c.completed_at < Now() - self._lease,  # so that no worker still writes their files
        )
        return self._all(query.order_by(jobs.c.completed_at).limit(_SWEPT_AT_ONCE))

    def forget(self, job: Job) -> None:
        self._db.rows(jobs.delete().where(jobs.c.seq == job.seq, _DELETED))

    def _hide(self, which: Condition) -> list[Job]:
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
        if self._exists(_RUNNING & expired):  # a read first, since a write would lock SQLite
            self._retry(expired, "stopped answering")

    def stalled(self, seconds: float) -> set[str]:
        """Workers whose job has not advanced for so long."""
        query = sa.select(jobs.c.worker_id).where(_RUNNING, jobs.c.stepped_at < Now() - seconds)
        return {row.worker_id for row in self._db.rows(query)}

    def _retry(self, which: Condition, cause: str) -> None:
        spent = jobs.c.attempts >= self._max_attempts
        message = f"gave up after {self._max_attempts} attempts: the last worker {cause}"
        self._update(_RUNNING & which & spent, **_failure("worker_lost", message))
        self._requeue(which & ~spent, cause)

    def _requeue(self, which: Condition, cause: str, **values: Any) -> None:
        live = jobs.c.stream.is_not(None)  # a stream cannot begin again
        self._update(_RUNNING & which & live, **_failure("worker_lost", f"the stream's worker {cause}"))
        self._update(_RUNNING & which & ~live, status="queued", stage=None, progress=0, worker_id=None, **values)

    def _fenced(self, job: Job, **values: Any) -> bool:
        still_claimed = _RUNNING & (jobs.c.seq == job.seq) & (jobs.c.token == job.token)
        return bool(self._update(still_claimed, **values))

    def _update(self, which: Condition, **values: Any) -> list[Job]:
        changed = self._all(jobs.update().where(which).values(**values).returning(jobs))
        for job in changed:
            if job.status in _ENDINGS:
                reason = f": {job.error['message']}" if job.error else ""
                log.info("%s %s%s", job.id, job.status, reason)
                self.tallies.ended(job)
        return changed

    def _exists(self, which: Condition) -> bool:
        return self._db.row(sa.select(jobs.c.seq).where(which).limit(1)) is not None

    def _all(self, statement: sa.Executable) -> list[Job]:
        return [Job(**row._asdict()) for row in self._db.rows(statement)]

    def _first(self, statement: sa.Executable) -> Job | None:
        return next(iter(self._all(statement)), None)


def _ending(status: str) -> dict[str, Any]:
    return {"status": status, "stage": None, "completed_at": Now()}


def _failure(code: str, message: str) -> dict[str, Any]:
    return {**_ending("failed"), "error": {"code": code, "message": message}}
