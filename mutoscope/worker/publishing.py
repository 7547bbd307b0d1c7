"""Hand in a finished render. It is worth far more than a wait for the storage or the database."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.patience import patiently
from mutoscope.scheduler.records import Job
from mutoscope.scheduler.storage import attempt_key

Result = TypeVar("Result")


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
    waiting = f"{job.id} is rendered, and waits to be published"
    return patiently(call, backend.settings.publish_retry_seconds, waiting)
