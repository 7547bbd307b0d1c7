"""Counters for the metrics. They are in the database, so that they cover every host and outlive deleted jobs."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from mutoscope.scheduler.database import Database, tallies
from mutoscope.scheduler.records import Job

log = logging.getLogger(__name__)
BUCKETS = (0.05, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, float("inf"))  # seconds
_COLUMNS = ("metric", "model", "label", "part")


class Tallies:
    def __init__(self, database: Database) -> None:
        self._db = database
        insert = database.insert(tallies)
        added = {"value": tallies.c.value + insert.excluded.value}
        self._add = insert.on_conflict_do_update(index_elements=_COLUMNS, set_=added)

    def ended(self, job: Job) -> None:
        counts: dict[tuple[str, str, str], float] = defaultdict(float)  # by metric, label and part
        counts["ended", job.status, ""] += 1
        if job.error:
            counts["failures", job.error["code"], ""] += 1
        for metric, label, seconds in _durations(job):
            bucket = next(bound for bound in BUCKETS if seconds <= bound)
            counts[metric, label, str(bucket)] += 1
            counts[metric, label, "sum"] += seconds
        # In one order, or two workers could deadlock.
        rows = [(metric, job.model, label, part, value) for (metric, label, part), value in sorted(counts.items())]
        try:
            self._db.rows(self._add.values(rows))
        except SQLAlchemyError:
            log.warning("%s is missing from the metrics: the database could not be written", job.id)

    def read(self) -> list[Any]:
        return self._db.rows(tallies.select())


def _durations(job: Job) -> Iterator[tuple[str, str, float]]:
    """For the histograms: a metric, a label and seconds."""
    if job.report:
        for stage, seconds in job.report.get("timings", {}).items():
            yield "stage", stage, seconds
    if job.started_at:
        yield "wait", "", job.started_at - job.created_at
