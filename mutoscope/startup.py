"""For Mutoscope's own processes. A library's user keeps their collector as it is."""

import functools
import gc
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mutoscope.engine import Engine


@functools.cache
def import_engine() -> type["Engine"]:
    """torch and diffusers make many objects that live for good. Scanning them takes a third of a start-up."""
    gc.disable()
    try:
        from mutoscope.engine import Engine
    finally:
        gc.freeze()
        gc.enable()
    return Engine
