"""A batch's output folder: what is left to render, and how a finished video takes its name."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mutoscope.batch import sheet
from mutoscope.batch.manifest import NAME, Manifest, file_digest
from mutoscope.batch.names import short_digest
from mutoscope.batch.plan import Item
from mutoscope.errors import RequestError
from mutoscope.media.files import PARTIAL_NAME, make_folder, prepare_output

_KEPT = ("timings", "fidelity", "warnings", "device", "video_id")


class Folder:
    """Its hidden `.mutoscope/` has the lock, videos on their way, and the saved clips of unfinished chains."""

    def __init__(self, path: Path, items: list[Item]) -> None:
        self.path, self._items, self._work = path, items, path / ".mutoscope"
        self._manifest = Manifest(path)
        self.failures: list[tuple[Item, str]] = []
        self.rendered = 0

    def staging(self, item: Item) -> Path:
        """Where its video is written first."""
        return self._work / f"{short_digest(item.output + item.digest, 24)}.mp4"

    def missing(self) -> list[Item]:
        """What has to be rendered. A video that is here under another name, after rows have moved, is copied."""
        manifest = self._manifest
        held = {item.output: manifest.holding(item.output) for item in self._items}
        wanted = [item for item in self._items if (held[item.output] or {}).get("digest") != item.digest]
        self._refuse_strangers(wanted)
        for item in self._items:  # a later attempt at other settings may have failed
            if (
                (record := held[item.output])
                and record["digest"] == item.digest
                and record is not manifest.latest(item.output)
            ):
                manifest.add(item, "completed", **{k: record[k] for k in (*_KEPT, "sha256", "bytes") if k in record})
        made, copies = manifest.made(), {}
        for item in wanted:  # all are copied before any is replaced
            for output in made.get(item.digest, ()):
                if output != item.output and (record := manifest.holding(output)) and record["digest"] == item.digest:
                    shutil.copyfile(self.path / output, self.staging(item))
                    copies[item.output] = {key: record[key] for key in _KEPT if key in record}
                    break
        for item in wanted:
            if item.output in copies:
                self._place(item, copies[item.output])
        return [item for item in wanted if item.output not in copies]

    def complete(self, item: Item, report: dict[str, Any], **facts: Any) -> None:
        warnings = (report.get("drift") or {}).get("warnings", [])
        self.rendered += self._place(item, {key: report.get(key) for key in _KEPT[:2]} | {"warnings": warnings} | facts)

    def fail(self, item: Item, code: str, message: str) -> None:
        self.failures.append((item, message))
        with suppress(OSError):
            self._manifest.add(item, "failed", error={"code": code, "message": message})

    def _place(self, item: Item, facts: dict[str, Any]) -> bool:
        staged, target = self.staging(item), self.path / item.output
        try:
            if not self._manifest.may_write(item.output):
                raise FileExistsError(0, "another file has taken its name")
            make_folder(target.parent)
            self._manifest.add(item, "completed", sha256=file_digest(staged), bytes=staged.stat().st_size, **facts)
            staged.replace(target)
        except OSError as error:
            self.fail(item, "storage_failed", f"cannot write {target}: {error.strerror}")
            return False
        return True

    def _refuse_strangers(self, wanted: list[Item]) -> None:
        root = self.path.resolve()
        for parent in {(self.path / item.output).parent for item in wanted}:
            if not parent.resolve().is_relative_to(root):
                raise RequestError(f"{parent} is a link that leads outside the output folder")
        names = [item.output for item in wanted if not self._manifest.may_write(item.output)]
        if names := names + [sheet.NAME] * (not sheet.may_write(self.path)):
            listed = "".join(f"\n  {self.path / name}" for name in names)
            refusal = "these files were not written by a batch, or have been changed since, and will not be replaced"
            raise RequestError(f"{refusal}. Move them, or choose another folder:{listed}")

    def close(self) -> None:
        """Also after Ctrl-C."""
        self._manifest.compact(self._items)
        records = [self._manifest.latest(item.output) for item in self._items]
        sheet.write(
            self.path,
            [(i, r if r and r.get("digest") == i.digest else None) for i, r in zip(self._items, records, strict=True)],
        )


@contextmanager
def open_folder(path: Path, items: list[Item]) -> Iterator[Folder]:
    prepare_output(path / NAME)
    (work := path / ".mutoscope").mkdir(exist_ok=True)
    lock = FileLock(work / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise RequestError(f"another batch is writing to {path}") from None
    try:
        _sweep(work)
        yield Folder(path, items)
    finally:
        _sweep(work)
        lock.release()


def _sweep(work: Path) -> None:
    for path in work.iterdir():
        if re.fullmatch(rf"[0-9a-f]{{24}}\.mp4|{PARTIAL_NAME}", path.name):
            path.unlink(missing_ok=True)
