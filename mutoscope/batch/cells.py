"""From a row's cells, as people type them, to a request's fields."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from mutoscope.batch.rows import PROMPT_NAMES, Row, field_for
from mutoscope.errors import RequestError
from mutoscope.request import IMAGES

_WHOLE = ("width", "height", "num_frames", "seed", "num_inference_steps", "priority")
_NUMBERS = (
    "seconds",
    "fps",
    "guidance_scale",
    "guidance_scale_2",
    "flow_shift",
    "density",
    "attention_tolerance",
    "drift_correction",
)
_SHEET_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!")


class Cells(NamedTuple):
    fields: dict[str, Any]
    extra: dict[str, Any]  # the other columns
    problems: list[RequestError]


def interpret(row: Row, folder: Path) -> Cells:
    """Paths are relative to `folder`."""
    found = Cells({}, {}, [RequestError(row.problem)] if row.problem else [])
    columns: dict[str, str] = {}
    for column, cell in row.cells:
        if (value := cell.strip() if isinstance(cell, str) else cell) in (None, "", []):
            continue
        if (field := field_for(column)) is None:
            found.extra[column.strip()] = value
        elif field in columns:
            found.problems.append(RequestError(f"is given twice, as {columns[field]!r} and {column!r}", field))
        else:
            columns[field] = column
            try:
                found.fields[field] = _value(field, value, folder)
            except RequestError as error:
                found.problems.append(RequestError(str(error), field))
    others = [name for name in PROMPT_NAMES[1:] if name in found.fields]
    if "prompt" not in columns and others:
        if len({str(found.fields[name]) for name in others}) > 1:
            found.problems.append(
                RequestError(f"both {' and '.join(others)} could be it; rename one to prompt", "prompt")
            )
        found.fields["prompt"] = found.fields.pop(others.pop(0))
    found.extra.update({columns[name]: found.fields.pop(name) for name in others})
    return found


def _value(field: str, value: Any, folder: Path) -> Any:
    if value in _SHEET_ERRORS:
        raise RequestError(f"is the spreadsheet error {value}")
    if field in _WHOLE or field in _NUMBERS:
        return number(value, field in _WHOLE)
    if field in (*PROMPT_NAMES, "negative_prompt") and type(value) in (int, float):
        return str(value)
    if field == "prompts":
        return [item.strip() if isinstance(item, str) else item for item in _items(value, r"\|")]
    if field == "lora":
        return _items(value, r"[|;\n]|,(?![0-9])")
    if not isinstance(value, str):
        return value
    if field in IMAGES and not re.match("data:|https?://", value):
        return str(beside(value, folder))
    return value.lower() if field in ("attention", "sampler") else value


def beside(name: str, folder: Path) -> Path:
    """Also a path that was typed on Windows."""
    with suppress(OSError, ValueError, RuntimeError):
        paths = [folder / Path(form).expanduser() for form in (name, name.strip('"').replace("\\", "/"))]
        return next((path for path in paths if path.exists()), paths[0])
    return folder / name


def _items(value: Any, separator: str) -> list[Any]:
    """A list, a JSON list in a cell, or a cell's parts."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(value), list | dict):
                return _items(parsed, separator)
        return [part.strip() for part in re.split(separator, value) if part.strip()]
    return value if isinstance(value, list) else [value]


def number(value: Any, whole: bool) -> Any:
    """Whatever is no number comes back as it is, for the request to refuse."""
    if isinstance(value, float) and whole and 1e15 <= abs(value) < float("inf"):
        raise RequestError(f"{value!r} has lost digits; store it as text")
    if not isinstance(value, str):
        return value
    text = re.sub(r"(?<=\d)[\s'’_](?=\d{3}\b)|^'|^=\"(?=.*\"$)|(?<=\d)\"$", "", value).replace("−", "-")
    percent, text = text.endswith("%"), text.removesuffix("%").strip()
    if grouped := re.fullmatch(r"([-+]?[1-9]\d{0,2}(([.,])\d{3})(\3\d{3})*)(?:(?!\3)[.,](\d+))?", text):
        plain = not (grouped[4] or grouped[5])  # one mark, which may be either kind
        if plain and whole and text.endswith("000"):
            raise RequestError(f"{value!r} could be {text[:-4]} or {text[:-4]}000; write it without the separator")
        if whole or not plain:
            text = f"{grouped[1].replace(grouped[3], '')}.{grouped[5] or 0}"
    if not (match := re.fullmatch(r"[-+]?(\d{1,30}[.,]?\d{0,30}|[.,]\d{1,30})([eE][-+]?\d{1,2})?", text)):
        return value
    exact = Decimal(text.replace(",", ".")) / (100 if percent else 1)
    if whole and match[2] and exact >= 10**11:
        raise RequestError(f"{value!r} has lost digits in a spreadsheet; store it as text")
    return int(exact) if whole and exact == int(exact) else float(exact)
