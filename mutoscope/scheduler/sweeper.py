"""Removes files that nobody needs. Any number of processes may do so at once."""

import json
import logging
import random
import re
import time

import sqlalchemy as sa

from mutoscope.media.files import PARTIAL_NAME
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.database import Now, jobs
from mutoscope.scheduler.facts import Facts
from mutoscope.scheduler.records import Job

log = logging.getLogger(__name__)
_TIDIED_UNTIL = "tidied_until"
_ORPHANS_SWEPT_AT = "orphans_swept_at"
_AT_ONCE = 200
_DAY = 86400
_JOB_FOLDER = "video_[0-9a-f]{24}"
# What a job that was never committed, or a worker that outlived its job, can leave in the job's folder.
_ORPHAN = "|".join(
    [
        r"(shots\.\d+\.)?(input_reference|last_image)",
        r"source|source\.png|reuse|input_video|control_video|mask|reference_images\.\d+",
        r"clips/clip-[\w-]+\.npz",
        r"\d+/preview\.jpg",
        rf"(\w+/)?{PARTIAL_NAME}",
    ]
)


class Sweeper:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._storage = backend.storage
        self._facts = Facts(backend.database)
        self._next_tidy = 0.0

    def sweep(self) -> None:
        """What the job table leads to."""
        table = self._backend.jobs
        retention = self._backend.settings.retention_seconds
        if retention:
            for job in table.expire(retention):
                self._storage.remove(job.id)
        # A record goes only after its files, so that a crash between the two leaves nothing behind for good.
        for job in table.deleted():
            self._storage.remove(job.id)
            table.forget(job)
        if time.monotonic() >= self._next_tidy:
            self._tidy()

    def _tidy(self) -> None:
        """A worker tidies up after its own job, but not if it has died, or the storage was away."""
        mark = self._facts.get(_TIDIED_UNTIL)
        ended = self._ended_after(*json.loads(mark or "[0, 0]"))
        for job in ended:
            self._storage.remove_leftovers(job)
        if ended:
            self._facts.replace(_TIDIED_UNTIL, mark, json.dumps([ended[-1].completed_at, ended[-1].seq]))
        if len(ended) < _AT_ONCE:  # at random, so that processes do not all tidy the same jobs at once
            self._next_tidy = time.monotonic() + random.uniform(0, self._backend.settings.lease_seconds)

    def _ended_after(self, moment: float, seq: int) -> list[Job]:
        """The oldest come first. Each ended so long ago that no worker still writes its files."""
        found = []
        for status in ("completed", "failed", "cancelled"):  # one at a time, so that each is a range of an index
            query = jobs.select().where(
                jobs.c.status == status,
                jobs.c.completed_at >= moment,
                jobs.c.completed_at < Now() - self._backend.settings.lease_seconds,
                (jobs.c.completed_at > moment) | (jobs.c.seq > seq),
                jobs.c.token > 0,
            )
            rows = self._backend.database.rows(query.order_by(jobs.c.completed_at, jobs.c.seq).limit(_AT_ONCE))
            found += [Job(**row._asdict()) for row in rows]
        return sorted(found, key=lambda job: (job.completed_at, job.seq))[:_AT_ONCE]

    def sweep_orphans(self) -> None:
        """Once a day, in one process: day-old folders that have no record, and hold nothing but leftovers."""
        last = self._facts.get(_ORPHANS_SWEPT_AT)
        now = time.time()
        if last and now - float(last) < _DAY:
            return
        if not self._facts.replace(_ORPHANS_SWEPT_AT, last, str(now)):
            return
        orphans = []
        for folder in self._folders_without_a_record():
            files = self._storage.files(folder)
            if not all(re.fullmatch(_ORPHAN, name) for name in files):
                # Then the others may be queued jobs of another database.
                log.warning("The storage has %s, which this database does not know. No orphan is swept.", folder)
                return
            if files and max(files.values()) < now - _DAY:
                orphans.append(folder)
        for folder in orphans:
            self._storage.remove(folder)
            log.info("Removed the files of %s, which has no record", folder)

    def _folders_without_a_record(self) -> list[str]:
        folders = [name for name in self._storage.names() if re.fullmatch(_JOB_FOLDER, name)]
        unknown = set(folders)
        for start in range(0, len(folders), _AT_ONCE):
            query = sa.select(jobs.c.id).where(jobs.c.id.in_(folders[start : start + _AT_ONCE]))
            unknown -= {row.id for row in self._backend.database.rows(query)}
        return sorted(unknown)
