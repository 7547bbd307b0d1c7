"""CSV, TSV and xlsx."""

import csv
import io
import itertools
import logging
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

from mutoscope.batch.rows import PROMPT_NAMES, Row, field_for, holds_prompts
from mutoscope.errors import RequestError

log = logging.getLogger(__name__)
_TOTAL = r"(?i)\s*((grand )?totals?|sum|average):?\s*"
_DELIMITERS = "\t;,|"
_SEARCH = 50  # lines, among which the header must be
_MAX_UNZIPPED = 512 * 2**20
_NO_HEADER = f"no column is named {', '.join(PROMPT_NAMES)} or prompts"
Line = tuple[str, list[Any]]


def read_delimited(text: str, expected: bool) -> list[Row] | None:
    """None if it is no table. `expected` says that the file's name promises one."""
    lines = text.split("\n")
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*', lines[0].strip(" "), re.I)
    delimiters, expected = declared[1] if declared else _DELIMITERS, expected or bool(declared)
    if declared:
        lines[0] = ""
    if found := _find_header(lines, delimiters, expected):
        start, delimiter = found
        if not any(mark in lines[start] for mark in _DELIMITERS):
            return _rows(_one_column(lines, start))
        return _rows(_records(lines, start, delimiter))
    _refuse_headless(lines, delimiters, expected)
    return _rows([("", ["prompt"]), *_one_column(lines, 0)]) if expected else None


def _split(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:50_000]], delimiter=delimiter, skipinitialspace=True), [])]


def _find_header(lines: list[str], delimiters: str, expected: bool) -> tuple[int, str] | None:
    """The line that names the most fields. A title may say "Prompts", and a prompt may begin "Text, ..."."""
    best, found = (0, False), None
    filled = list(itertools.islice(((n, line) for n, line in enumerate(lines) if line.strip()), _SEARCH))
    for order, (number, line) in enumerate(filled):
        for delimiter in delimiters:
            cells = [cell for cell in _split(line, delimiter) if cell]
            if not any(map(holds_prompts, cells)):
                continue
            known = {field_for(cell) for cell in cells} - {None}
            below = [later for _, later in filled[order + 1 :]]
            # "text" and "caption" are also words that a prompt may use.
            sure = bool(known & {"prompt", "prompt_en", "prompts"}) or (len(cells) == 1 and (expected or not order))
            if (sure or _heads(line, below, delimiter, len(known), expected)) and (len(known), len(cells) > 1) > best:
                best, found = (len(known), len(cells) > 1), (number, delimiter)
    return found


def _heads(line: str, below: list[str], delimiter: str, known: int, expected: bool) -> bool:
    """Whether a line is not written as prose, and the lines below it fit under it."""
    width = len(_split(line, delimiter))
    if width == 1 or (f"{delimiter} " in line and known < 2):
        return False
    return expected or all(len(_split(row, delimiter)) == width for row in below if '"' not in row)


def _refuse_headless(lines: list[str], delimiters: str, expected: bool) -> None:
    filled = [(n, line) for n, line in enumerate(lines, 1) if line.strip()][:_SEARCH]
    for delimiter in delimiters:
        table = [_split(line, delimiter) for _, line in filled]
        if not table or len(table[0]) < 2:
            continue
        prose = delimiter != "\t" and all(f"{delimiter} " in line for _, line in filled if delimiter in line)
        even = len({len(cells) for cells in table}) == 1 and not prose and (expected or delimiter == "\t")
        if (even and any(any(cells[1:]) for cells in table)) or (not prose and any(map(field_for, table[0]))):
            raise RequestError(
                f"line {filled[0][0]} looks like a table's first row ({', '.join(table[0])[:80]}), but {_NO_HEADER}. "
                "Add or mend the header; if each line is one whole prompt, make the first line `prompt`"
            )


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[Line]:
    csv.field_size_limit(2**24)
    reader = csv.reader((f"{line}\n" for line in lines[start:]), delimiter=delimiter, skipinitialspace=True)
    first = start
    for cells in reader:
        # The reader would take the rest of the file for one cell.
        if (
            start + reader.line_num > first + 1
            and sum(line.count('"') for line in lines[first : start + reader.line_num]) % 2
        ):
            raise RequestError(f"line {first + 1}: a quote is opened and never closed")
        yield f"line {first + 1}", cells
        first = start + reader.line_num


def _one_column(lines: list[str], start: int) -> Iterator[Line]:
    """With one column, a comma is part of the prompt, quoted or not."""
    pattern = re.compile(r' *"((?:[^"]|"")*+)"[ ,;\t]*(?:\n|\Z)|([^\n]*)(?:\n|\Z)')
    number = start + 1
    for match in pattern.finditer("\n".join(lines[start:])):
        cell = match[2] if match[1] is None else match[1].replace('""', '"')
        yield f"line {number}", [cell if cell.strip(",; \t") else ""]
        number += match[0].count("\n")


def _blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _rows(lines: Iterable[Line]) -> list[Row]:
    """The first line is the header."""
    (_, header), *body = lines
    names, rows = ["" if cell is None else str(cell).strip() for cell in header], []
    width = max(n for n, name in enumerate(names, 1) if name)
    for where, cells in body:
        if all(map(_blank, cells)) or cells == header:
            continue
        named = [(name or f"column {n}", cell) for n, (name, cell) in enumerate(zip(names, cells, strict=False), 1)]
        surplus = not all(map(_blank, cells[width:]))
        problem = f"has more cells than the header's {width}; put quotes round a cell that holds the separator"
        rows.append(Row(where, named, problem if surplus else None))
    if rows and any(holds_prompts(name) and re.fullmatch(_TOTAL, str(cell)) for name, cell in rows[-1].cells):
        log.warning("%s looks like a row of totals, but is taken as a prompt.", rows[-1].where.capitalize())
    return rows


def read_workbook(data: bytes) -> list[Row]:
    sheets = _sheets(data)
    tables = {}
    for name, lines in sheets.items():
        scores = [any(map(holds_prompts, cells)) * _header_score(cells) for _, cells in lines[:_SEARCH]]
        if any(scores):
            tables[name] = lines[scores.index(max(scores)) :]
    if len(tables) > 1:
        raise RequestError(f"the sheets {', '.join(map(repr, tables))} all have prompts; save one of them by itself")
    if tables:
        return _rows(*tables.values())
    columns = {
        (name, n) for name, lines in sheets.items() for _, cells in lines for n, c in enumerate(cells) if not _blank(c)
    }
    if len(columns) != 1:
        raise RequestError(f"{_NO_HEADER} in any sheet")
    ((name, column),) = columns
    return _rows([("", ["prompt"]), *((where, cells[column : column + 1]) for where, cells in sheets[name])])


def _header_score(cells: list[Any]) -> int:
    return sum(1 + 100 * bool(field_for(str(cell))) for cell in cells if not _blank(cell))


def _sheets(data: bytes) -> dict[str, list[Line]]:
    import openpyxl

    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > _MAX_UNZIPPED:
            raise ValueError(f"it unpacks to over {_MAX_UNZIPPED // 2**20} MiB")
        with warnings.catch_warnings(action="ignore"):
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=only) for only in (True, False)
            )
            return {
                s.title: list(_lines(s, formulas[s.title])) for s in values.worksheets if s.sheet_state == "visible"
            }
    except RequestError:
        raise
    except Exception as error:  # openpyxl lets its parsers' errors through
        raise RequestError(f"cannot read it as an xlsx workbook: {error}") from None


def _lines(sheet: Any, formulas: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # some writers state them wrongly
    formulas.reset_dimensions()
    rows = [list(cells) for cells in sheet.iter_rows(values_only=True)]
    written = formulas.iter_rows() if any(None in cells for cells in rows) else itertools.repeat(())
    for number, (cells, sources) in enumerate(zip(rows, written, strict=False), 1):
        for value, source in zip(cells, sources, strict=False):
            if value is None and source.data_type == "f" and '""' not in str(source.value):
                raise RequestError(
                    f"cell {source.coordinate} is a formula with no saved result; open the file and save it"
                )
        if not all(map(_blank, cells)):
            yield f"row {number}", [re.sub("(_x000D_|\r)\n?", "\n", c) if isinstance(c, str) else c for c in cells]
