"""Saved clips in a folder beside the output, for runs without a server."""

import json
import re
from contextlib import suppress
from pathlib import Path

from mutoscope.media.files import PARTIAL_NAME, atomic


class ClipFolder:
    """`OUT.mp4.clips/` holds `clip-N.npz`, and `run.json`, version 1, with the seed that was drawn."""

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name.encode()[:240].decode(errors='ignore')}.clips")
        self._run: str | None = None

    def seed(self, prompt: str, drawn: int) -> int:
        """The seed of an unfinished run of this prompt, or else `drawn`, which is kept with the first clip."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            run = json.loads((self.path / "run.json").read_bytes())
            if (run["version"], run["prompt"]) == (1, prompt):
                return int(run["seed"])
        self._run = json.dumps({"version": 1, "prompt": prompt, "seed": drawn})
        return drawn

    def load(self, index: int) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.path / f"clip-{index + 1}.npz").read_bytes()
        return None

    def save(self, index: int, data: bytes) -> None:
        self.path.mkdir(exist_ok=True)
        if self._run:
            self._write("run.json", self._run.encode())
            self._run = None
        self._write(f"clip-{index + 1}.npz", data)

    def clear(self) -> None:
        """Removes only what it wrote."""
        with suppress(OSError):
            for path in self.path.iterdir():
                if re.fullmatch(rf"clip-\d+\.npz|run\.json|{PARTIAL_NAME}", path.name):
                    path.unlink()
            self.path.rmdir()

    def _write(self, name: str, data: bytes) -> None:
        with atomic(self.path / name) as partial:
            partial.write_bytes(data)
