"""What the fork server of forked.py imports."""

from mutoscope.startup import import_engine

import_engine()
