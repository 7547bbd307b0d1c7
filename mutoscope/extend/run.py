"""What a caller can add to a request, for one run of it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from mutoscope.events import Pixels, Sketching


class Origin(NamedTuple):
    """The end of a video that is being continued."""

    frame: Pixels  # [height, width, 3], at any size
    prompt: str | None = None
    anchor: list[list[float]] | None = None  # as its report has it


class ClipStore(Protocol):
    def load(self, index: int) -> bytes | None: ...

    def save(self, index: int, data: bytes) -> None: ...


class Run(NamedTuple):
    origin: Origin | None = None
    store: ClipStore | None = None
    steer: Callable[[], str | None] = lambda: None  # asked before each clip or block; gives the viewer's prompt, if any
    on_sketch: Sketching | None = None


class Enough(Exception):
    """Throw it into a render to end the video where it stands. The render answers with Done."""
