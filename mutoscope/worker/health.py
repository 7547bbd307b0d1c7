"""Tell a bad job from a bad worker."""

import logging
from pathlib import Path

import numpy as np

from mutoscope.engine import Engine
from mutoscope.media.stills import encode
from mutoscope.request import VideoRequest
from mutoscope.scheduler.storage import Storage

log = logging.getLogger(__name__)
NOT_ITS_FAULT = ("invalid_request", "viewer_lost")
_SUSPECT, _HOPELESS = 3, 10  # failures in a row


class Health:
    def __init__(self, engine: Engine, storage: Storage, scratch: Path) -> None:
        self._engine, self._storage, self._scratch = engine, storage, scratch
        self.failures = 0

    def works(self) -> bool:
        """Whether a tiny video can be rendered and stored."""
        spec, key = self._engine._parts.spec, f"checks/{self._scratch.name}"
        image = encode(np.full((16, 16, 3), 128, np.uint8), "PNG")
        request = VideoRequest(
            prompt="a test",
            size=f"{2 * spec.grid}x{2 * spec.grid}",
            num_frames=5,
            num_inference_steps=2,
            input_reference=image if spec.image == "channels" else None,
            last_image=image if spec.last_image == "required" else None,
        )
        try:
            self._storage.put(key, self._engine.render(request).save(self._scratch / "check.mp4"))
            self._storage.remove(key)
        except Exception as error:
            log.warning("This worker fails its own check: %s", str(error).partition("\n")[0])
            return False
        return True

    def should_rest(self, alone: bool) -> bool:
        """After a failure. With no other worker, a few jobs get to fail first, and so tell their owners why."""
        self.failures += 1
        return self.failures >= _HOPELESS or ((not alone or self.failures >= _SUSPECT) and not self.works())
