"""Messages go to standard error."""

import logging
import sys


class _Stderr(logging.Handler):
    """Looks the stream up each time, because a progress bar swaps it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def start_logging(server: bool = False) -> None:
    layout = "%(asctime)s %(levelname)s [%(process)d] %(message)s" if server else "%(message)s"
    logging.basicConfig(format=layout, handlers=[_Stderr()], force=True)
    logging.getLogger("mutoscope").setLevel(logging.INFO)
