"""Hand in a finished render. It is worth far more than a wait for the storage or the database."""

import errno
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy.exc import SQLAlchemyError

from mutoscope.models.hub import first_line
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.records import Job
from mutoscope.scheduler.storage import attempt_key

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_LONGEST_PAUSE = 5.0


def store(backend: Backend, job: Job, name: str, content: bytes | Path) -> None:
    _retrying(backend, job, lambda: backend.storage.put(attempt_key(job, name), content))


def complete(backend: Backend, job: Job, report: dict[str, Any], output: dict[str, Any]) -> bool:
    """False if the claim no longer holds."""

    def write() -> bool:
        if backend.jobs.complete(job, report, output=output):
            return True
        # An earlier try may have been committed, and only its answer lost.
        row = backend.jobs.get(job.id)
        return row is not None and row.status == "completed" and row.token == job.token

    return _retrying(backend, job, write)


def _retrying(backend: Backend, job: Job, call: Callable[[], Result]) -> Result:
    deadline = time.monotonic() + backend.settings.publish_retry_seconds
    pause = 0.25
    while True:
        try:
            return call()
        except (OSError, SQLAlchemyError) as error:
            if _will_not_pass(error) or time.monotonic() + pause > deadline:
                raise
            log.warning("%s is rendered, and waits to be published: %s", job.id, first_line(error))
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _will_not_pass(error: Exception) -> bool:
    """These need an operator, whom a failed job tells."""
    return isinstance(error, PermissionError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
