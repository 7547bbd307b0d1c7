"""The file that `--shots` names. It is read as a prompt file is, with a shot for each row."""

import difflib
import logging
from pathlib import Path
from typing import Any

from mutoscope.batch.cells import interpret
from mutoscope.batch.reading import MAX_BYTES, read_rows
from mutoscope.batch.rows import Row
from mutoscope.errors import RequestError
from mutoscope.request import FIELD_NAMES, Shot

log = logging.getLogger(__name__)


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
    fields, extra, problems = interpret(row, folder)
    if problems:
        raise RequestError(f"{row.where}: {problems[0]}")
    for column, value in extra.items():
        name = column.lower()
        # `cut` arrives here. So does a misspelt field, which the request then refuses.
        if name in FIELD_NAMES or difflib.get_close_matches(name, Shot.model_fields, 1, 0.7):
            fields[name] = value
        else:
            log.warning("%s: %r is no field of a shot, and is ignored.", row.where.capitalize(), column)
    return fields
