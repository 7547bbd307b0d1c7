"""The file that `--shots` names. It is read as a prompt file is, with a shot for each row."""

from pathlib import Path
from typing import Any

from mutoscope.batch.cells import interpret
from mutoscope.batch.reading import MAX_BYTES, read_rows
from mutoscope.batch.rows import Row
from mutoscope.errors import RequestError


def read_storyboard(path: Path) -> dict[str, Any]:
    """A request's fields: `shots`, and any that stand beside it in the file. Paths are relative to the file."""
    try:
        with path.open("rb") as file:
            rows = read_rows(file.read(MAX_BYTES + 1), path.suffix)
        entries = [_fields(row, path.parent) for row in rows]
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}", "shots") from None
    except RequestError as error:
        raise RequestError(f"{path}: {error}", "shots") from None
    if len(entries) == 1 and "shots" in entries[0]:
        return entries[0]
    return {"shots": entries}


def _fields(row: Row, folder: Path) -> dict[str, Any]:
    """Other columns are kept, `cut` among them, so that a misspelt one is refused and not dropped."""
    fields, extra, problems = interpret(row, folder)
    if problems:
        raise RequestError(f"{row.where}: {problems[0]}")
    return fields | {name.lower(): value for name, value in extra.items()}
