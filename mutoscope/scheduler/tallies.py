"""Counters for the metrics. They are in the database, so that they cover every host and outlive deleted jobs."""

import logging
from collections import defaultdict
from typing import Any

from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError

from mutoscope.scheduler.database import Database, tallies

log = logging.getLogger(__name__)
BUCKETS = (0.05, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, float("inf"))  # seconds
_COLUMNS = ("metric", "model", "label", "part")


class Tallies:
    def __init__(self, database: Database) -> None:
        self._db = database
        insert = (sqlite if database.engine.dialect.name == "sqlite" else postgresql).insert(tallies)
        added = {"value": tallies.c.value + insert.excluded.value}
        self._add = insert.on_conflict_do_update(index_elements=_COLUMNS, set_=added)

    def ended(self, job: Any) -> None:
        counts: dict[tuple[str, str, str], float] = defaultdict(float, {("ended", job.status, ""): 1})
        if job.error:
            counts["failures", job.error["code"], ""] += 1
        times = [("stage", stage, seconds) for stage, seconds in (job.report or {}).get("timings", {}).items()]
        if job.started_at:
            times.append(("wait", "", job.started_at - job.created_at))
        for metric, label, seconds in times:
            counts[metric, label, str(next(bound for bound in BUCKETS if seconds <= bound))] += 1
            counts[metric, label, "sum"] += seconds
        # In one order, or two workers could deadlock.
        rows = [(metric, job.model, label, part, value) for (metric, label, part), value in sorted(counts.items())]
        try:
            self._db.rows(self._add.values(rows))
        except SQLAlchemyError:
            log.warning("%s is missing from the metrics: the database could not be written", job.id)

    def read(self) -> list[Any]:
        return self._db.rows(tallies.select())
