"""Wait for a storage or a database that is away. A render is worth far more than the wait."""

import errno
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy.exc import SQLAlchemyError

from mutoscope.models.hub import first_line

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_LONGEST_PAUSE = 5.0


def patiently(
    call: Callable[[], Result], seconds: float, waiting: str, final: tuple[type[Exception], ...] = ()
) -> Result:
    """`waiting` is what the log says before each new try. The errors in `final` are answers, and raised at once."""
    deadline = time.monotonic() + seconds
    pause = 0.25
    while True:
        try:
            return call()
        except final:
            raise
        except (OSError, SQLAlchemyError) as error:
            if _will_not_pass(error) or time.monotonic() + pause > deadline:
                raise
            log.warning("%s: %s", waiting, first_line(error))
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _will_not_pass(error: Exception) -> bool:
    """These need an operator, whom a failed job tells."""
    return isinstance(error, PermissionError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
