"""xlsx."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from mutoscope.batch.rows import Row, field_for, holds_prompts
from mutoscope.batch.tables import HEADER_WITHIN, NO_HEADER, PROMPT_HEADER, Line, is_blank, table_rows
from mutoscope.errors import RequestError

_MAX_UNZIPPED = 512 * 2**20


def read_workbook(data: bytes) -> list[Row]:
    sheets = _sheets(data)
    tables = {}
    for name, lines in sheets.items():
        scores = [_header_score(cells) for _, cells in lines[:HEADER_WITHIN]]
        if any(scores):
            tables[name] = lines[scores.index(max(scores)) :]
    if len(tables) > 1:
        names = ", ".join(map(repr, tables))
        raise RequestError(f"the sheets {names} all have prompts; save one of them by itself")
    if tables:
        return table_rows(*tables.values())
    return table_rows([PROMPT_HEADER, *_only_column(sheets)])


def _header_score(cells: list[Any]) -> int:
    """Names of fields count most. Other names settle a tie, as between a title and the header."""
    if not any(map(holds_prompts, cells)):
        return 0
    names = [str(cell) for cell in cells if not is_blank(cell)]
    fields = [name for name in names if field_for(name)]
    return 100 * len(fields) + len(names)


def _only_column(sheets: dict[str, list[Line]]) -> list[Line]:
    """A workbook with no header is a list of prompts, if it fills just one column."""
    filled = set()
    for name, lines in sheets.items():
        for _, cells in lines:
            filled |= {(name, column) for column, cell in enumerate(cells) if not is_blank(cell)}
    if len(filled) != 1:
        raise RequestError(f"{NO_HEADER} in any sheet")
    name, column = filled.pop()
    return [(where, cells[column : column + 1]) for where, cells in sheets[name]]


def _sheets(data: bytes) -> dict[str, list[Line]]:
    import openpyxl

    try:
        unzipped = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
        if unzipped > _MAX_UNZIPPED:
            raise ValueError(f"it unpacks to over {_MAX_UNZIPPED // 2**20} MiB")
        with warnings.catch_warnings(action="ignore"):
            values = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            formulas = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=False)
            visible = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
            return {sheet.title: list(_lines(sheet, formulas[sheet.title])) for sheet in visible}
    except RequestError:
        raise
    except Exception as error:  # openpyxl lets its parsers' errors through
        raise RequestError(f"cannot read it as an xlsx workbook: {error}") from None


def _lines(sheet: Any, formulas: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # some writers state them wrongly
    formulas.reset_dimensions()
    rows = [list(cells) for cells in sheet.iter_rows(values_only=True)]
    if any(None in cells for cells in rows):
        _refuse_unsaved_formulas(rows, formulas)
    for number, cells in enumerate(rows, 1):
        if not all(map(is_blank, cells)):
            yield f"row {number}", [_with_plain_newlines(cell) for cell in cells]


def _refuse_unsaved_formulas(rows: list[list[Any]], formulas: Any) -> None:
    for values, sources in zip(rows, formulas.iter_rows(), strict=False):
        for value, source in zip(values, sources, strict=False):
            if value is None and source.data_type == "f" and '""' not in str(source.value):
                problem = f"cell {source.coordinate} is a formula with no saved result"
                raise RequestError(f"{problem}; open the file and save it")


def _with_plain_newlines(cell: Any) -> Any:
    if isinstance(cell, str):
        return re.sub("(_x000D_|\r)\n?", "\n", cell)
    return cell
