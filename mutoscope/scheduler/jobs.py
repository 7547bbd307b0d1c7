"""The job table. Every transition is one statement, and a worker's writes need its claim's token."""

import logging
import secrets
from typing import Any

import sqlalchemy as sa

from mutoscope.request import ResolvedRequest
from mutoscope.scheduler.database import Database, Now, jobs
from mutoscope.scheduler.listing import Listing
from mutoscope.scheduler.records import ENDINGS, Job, Key, ModelQueue
from mutoscope.scheduler.tallies import Tallies
from mutoscope.scheduler.turns import Lane, Turns, placing
from mutoscope.scheduler.usage import Usage, gpu_seconds_so_far

log = logging.getLogger(__name__)
Condition = sa.ColumnElement[bool]
_RUNNING = jobs.c.status == "in_progress"
_QUEUED = jobs.c.status == "queued"
_ENDED = jobs.c.status.in_(ENDINGS)
_DELETED = jobs.c.status == "deleted"  # hidden, and kept only until its files are surely gone
_OTHER = jobs.alias("other")
_SWEPT_AT_ONCE = 200
_RESERVED_SECONDS = 3600


class TooManyQueued(Exception):
    """A key has as many jobs waiting as its cap allows."""


def new_id() -> str:
    return f"video_{secrets.token_hex(12)}"


def describe_output(size: tuple[int, int], frames: int, seconds: float) -> dict[str, Any]:
    return {"size": "{}x{}".format(*size), "frames": frames, "seconds": seconds}


class Jobs:
    def __init__(self, database: Database, lease: float, max_attempts: int) -> None:
        self.tallies = Tallies(database)
        self.turns = Turns(database)
        self.usage = Usage(database)
        self._everyones = Listing(database)
        self._db = database
        self._lease = lease
        self._max_attempts = max_attempts

    def reserve(self, job_id: str) -> None:
        """Before a job's uploads are stored. It counts as deleted, so they are swept if the job never follows."""
        blank = {"model": "", "request": {}, "shared_rank": 0, "output": {}}
        times = {"created_at": Now(), "completed_at": Now() + _RESERVED_SECONDS}
        self._db.rows(jobs.insert().values(id=job_id, status="deleted", **blank, **times))

    def add(
        self, job_id: str, request: ResolvedRequest, reserved: bool = False, key: Key | None = None, **columns: Any
    ) -> Job:
        """Raises TooManyQueued at the key's cap."""
        values = _new_row(request, key, columns) | {"id": job_id}
        if key and key.max_queued is not None:
            if not reserved:
                self.reserve(job_id)
            job = self._add_under_cap(values, key.max_queued)
        elif reserved:
            job = self._first(jobs.update().where(jobs.c.id == job_id, _DELETED).values(**values).returning(jobs))
        else:
            job = self._first(jobs.insert().values(**values).returning(jobs))
        if job is None:
            raise TimeoutError(f"storing the uploads of {job_id} took over {_RESERVED_SECONDS} s")
        return job

    def _add_under_cap(self, values: dict[str, Any], cap: int) -> Job | None:
        """One statement counts and takes the next ticket, so a job that it has not counted has that ticket too."""
        owned = _OTHER.c.owner == values["owner"]
        queued = sa.select(sa.func.count()).where(owned, _OTHER.c.status == "queued").scalar_subquery()
        last = sa.select(sa.func.max(_OTHER.c.ticket)).where(owned, _OTHER.c.ticket.is_not(None)).scalar_subquery()
        write = jobs.update().where(jobs.c.id == values["id"], _DELETED, queued < cap)
        write = write.values(**values, ticket=sa.func.coalesce(last, 0) + 1)
        while True:
            try:
                job = self._first(write.returning(jobs))
            except sa.exc.IntegrityError as error:
                if "jobs_ticket" not in str(error.orig):  # SQLite has one writer at a time, and no such race
                    raise
                continue
            if job is None and self.get(values["id"], deleted_too=True):
                raise TooManyQueued
            return job

    def get(self, job_id: str, deleted_too: bool = False) -> Job | None:
        """Whoever's it is."""
        return self._everyones.get(job_id, deleted_too)

    def by_key(self, idempotency_key: str) -> Job | None:
        return self._first(jobs.select().where(jobs.c.idempotency_key == idempotency_key))

    def page(self, after: Job | None, limit: int, ascending: bool, status: str | None = None) -> list[Job]:
        return self._everyones.page(after, limit, ascending, [status] if status else [])

    def position(self, job: Job) -> int:
        """1 for the job that is next."""
        return self.turns.position(job)

    def queues(self) -> list[ModelQueue]:
        oldest = Now() - sa.func.min(jobs.c.created_at)
        query = sa.select(jobs.c.model, sa.func.count(), oldest).where(_QUEUED).group_by(jobs.c.model)
        return [ModelQueue(*row) for row in self._db.rows(query)]

    def recent(self, model: str) -> list[Job]:
        """The last jobs that were completed, streams aside."""
        completed = (jobs.c.status == "completed") & jobs.c.completed_at.is_not(None)  # as the index has it
        query = jobs.select().where(completed, jobs.c.model == model, jobs.c.stream.is_(None))
        return self._all(query.order_by(jobs.c.completed_at.desc()).limit(20))

    def running(self, model: str) -> list[Job]:
        return self._all(jobs.select().where(_RUNNING, jobs.c.model == model))

    def waiting(self, model: str) -> bool:
        """Whether a job waits that no cap holds back."""
        return next(self.turns.open_lanes(model), None) is not None

    def claim(self, model: str, worker_id: str) -> Job | None:
        """The first job of the lane whose turn it is."""
        emptied: set[tuple[int, str]] = set()
        while opening := next(self.turns.open_lanes(model, emptied), None):
            lane, slot = opening
            if not self.turns.take(model, lane):
                continue
            try:
                job = self._claim_from(lane, model, worker_id, slot)
            except sa.exc.IntegrityError:  # another worker has just taken that slot
                continue
            if job:
                return job
            emptied.add((lane.shared_rank, lane.owner))  # another worker is taking its last job
        return None

    def _claim_from(self, lane: Lane, model: str, worker_id: str, slot: int | None) -> Job | None:
        best = lane.in_order(model).limit(1).with_for_update(skip_locked=True)
        claimed = self._update(
            (jobs.c.seq == best.scalar_subquery()) & _QUEUED,
            status="in_progress",
            worker_id=worker_id,
            slot=slot,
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

    def advance(self, job: Job, stage: str, progress: int, **columns: Any) -> bool:
        times = {"stepped_at": Now(), "lease_until": Now() + self._lease}
        return self._fenced(job, stage=stage, progress=progress, **times, **columns)

    def complete(self, job: Job, report: dict[str, Any], **columns: Any) -> bool:
        """A stream that was cancelled meanwhile stays so, and gains its recording."""
        if self._fenced(job, **_ending("completed"), progress=100, report=report, **columns):
            return True
        if not job.stream:
            return False
        cancelled = (jobs.c.status == "cancelled") & (jobs.c.seq == job.seq) & (jobs.c.token == job.token)
        # Not through `_update`: its end has been counted already.
        return bool(self._all(jobs.update().where(cancelled).values(report=report, **columns).returning(jobs)))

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

    def forget(self, job: Job) -> None:
        self._db.rows(jobs.delete().where(jobs.c.seq == job.seq, _DELETED))

    def _hide(self, which: Condition) -> list[Job]:
        self.usage.keep(which)
        blank = dict.fromkeys(["report", "error", "origin", "stream", "idempotency_key", "webhook"])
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
        self._update(_RUNNING & which & ~live, **_leaving("queued"), progress=0, worker_id=None, **values)

    def _fenced(self, job: Job, **values: Any) -> bool:
        still_claimed = _RUNNING & (jobs.c.seq == job.seq) & (jobs.c.token == job.token)
        return bool(self._update(still_claimed, **values))

    def _update(self, which: Condition, **values: Any) -> list[Job]:
        changed = self._all(jobs.update().where(which).values(**values).returning(jobs))
        for job in changed:
            if job.status in ENDINGS:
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


def _new_row(request: ResolvedRequest, key: Key | None, columns: dict[str, Any]) -> dict[str, Any]:
    size = (request.width, request.height)
    values: dict[str, Any] = {
        "model": request.model,
        "request": request._settings(),
        "output": describe_output(size, request.num_frames, request.seconds),
        **placing(request.priority, key),
    }
    if columns.get("stream"):  # its length is what has been made so far
        values["output"] = describe_output(size, 0, 0.0)
    return values | columns | {"status": "queued", "created_at": Now(), "completed_at": None}


def _leaving(status: str) -> dict[str, Any]:
    """What changes when an attempt ends, if one is under way."""
    return {"status": status, "stage": None, "slot": None, "gpu_seconds": gpu_seconds_so_far()}


def _ending(status: str) -> dict[str, Any]:
    return {**_leaving(status), "completed_at": Now()}


def _failure(code: str, message: str) -> dict[str, Any]:
    return {**_ending("failed"), "error": {"code": code, "message": message}}
