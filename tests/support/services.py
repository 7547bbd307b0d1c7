"""The benchmarks' loopback services. A test that needs one that is not installed is skipped."""

import contextlib
import os

import pytest

from benchmarks import services
from benchmarks.services import Service, free_port

__all__ = ["Service", "absent", "free_port", "postgres", "program", "redis", "s3"]


def absent(reason):
    """CI installs everything, so there nothing may be skipped."""
    (pytest.fail if os.environ.get("MUTOSCOPE_TEST_EVERYTHING") else pytest.skip)(f"{reason}; .ci/run installs it")


@contextlib.contextmanager
def _needed():
    try:
        yield
    except services.NotInstalled as error:
        absent(str(error))


program = _needed()(services.program)
redis = _needed()(services.redis)
s3 = _needed()(services.s3)


def postgres():
    program("initdb")
    return services.postgres()
