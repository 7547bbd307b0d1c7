"""Saved clips in a folder, for runs without a server."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Self

from mutoscope.media.files import PARTIAL_NAME, atomic
from mutoscope.request import VideoRequest, draw_seed


class ClipFolder:
    """It holds `clip-NAME.npz`, and `run.json`, version 1, with the seed that was drawn."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._run: str | None = None  # written with the first clip
        self._used = {"run.json"}

    @classmethod
    def beside(cls, output: Path) -> Self:
        name = os.fsencode(output.name)[:240].decode(errors="ignore")
        return cls(output.with_name(f"{name}.clips"))

    def with_seed(self, request: VideoRequest) -> VideoRequest:
        """A request without a seed takes that of an earlier run of its prompt, or draws one that is then kept."""
        if request.seed is not None:
            return request
        prompt = None if request.shots else request.prompt  # a storyboard stays itself through any edit
        with suppress(OSError, ValueError, KeyError, TypeError):
            run = json.loads((self.path / "run.json").read_bytes())
            if run["version"] == 1 and run["prompt"] == prompt:
                return request._replace(seed=run["seed"])
        seed = draw_seed()
        self._run = json.dumps({"version": 1, "prompt": prompt, "seed": seed})
        return request._replace(seed=seed)

    def load(self, name: str) -> bytes | None:
        self._used.add(f"clip-{name}.npz")
        with suppress(FileNotFoundError):
            return (self.path / f"clip-{name}.npz").read_bytes()
        return None

    def save(self, name: str, data: bytes) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self._run:
            self._write("run.json", self._run.encode())
            self._run = None
        self._write(f"clip-{name}.npz", data)

    def clear(self, keep_used: bool = False) -> None:
        """Removes only what it wrote. With `keep_used`, the clips that this run asked for stay."""
        with suppress(OSError):
            for path in self.path.iterdir():
                ours = re.fullmatch(rf"clip-[0-9a-f]+\.npz|run\.json|{PARTIAL_NAME}", path.name)
                if ours and not (keep_used and path.name in self._used):
                    path.unlink()
            self.path.rmdir()

    def _write(self, name: str, data: bytes) -> None:
        with atomic(self.path / name) as partial:
            partial.write_bytes(data)
