"""Read a prompt file. Its content decides the format; its extension only settles what the content leaves open."""

import json
import re
from contextlib import suppress

from mutoscope.batch.lines import read_lines
from mutoscope.batch.rows import Row, field_for
from mutoscope.batch.tables import read_delimited
from mutoscope.batch.text import decode
from mutoscope.batch.trees import read_json, read_yaml
from mutoscope.batch.workbooks import read_workbook
from mutoscope.errors import RequestError

MAX_BYTES = 128 * 2**20
_YAML_SUFFIXES = (".yaml", ".yml")
_JSON_START = re.compile(r"""\s*(\[\s*)*(\{\s*["']|\{\s*\})|\s*(\[\s*)+("|\]\s*\Z)""")
_BROKEN_JSON_START = re.compile(r"\s*(\[\s*[\n{]|\{\s*(\n|\w+\s*:))")
_YAML_PREAMBLE = re.compile(r"\s*#|---\s*$|%YAML")
_YAML_KEY = re.compile(r"""\s*(?P<dash>- +)?\{? *["']?(?P<name>[\w -]+)["']? *:(\s|$)""")
_YAML_COLLECTION = re.compile(r"\s*(-(\s|$)|\[\s*$|\[.*\]\s*$|[\[{\s]*\{.*:)")
_YAML_TEXT_ITEM = re.compile(r"""- +(["'].*["']\s*$|(?!.*(: | #))\w)""")


def read_rows(data: bytes, suffix: str = "", shots_are_rows: bool = False) -> list[Row]:
    """A file that is one object with `shots` is one storyboard, unless `shots_are_rows`."""
    if len(data) > MAX_BYTES:
        raise RequestError(f"it is over the limit of {MAX_BYTES // 2**20} MiB")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise RequestError("this is an old .xls workbook, or one with a password; save it as plain xlsx or CSV")
    is_zip = data.startswith(b"PK\x03\x04")
    rows = read_workbook(data) if is_zip else _read_text(decode(data), suffix.lower(), shots_are_rows)
    if not rows:
        raise RequestError("it has no prompts")
    return rows


def _read_text(text: str, suffix: str, shots_are_rows: bool) -> list[Row]:
    if text.lstrip().startswith(("{\\rtf", "%PDF")):
        raise RequestError("this is a formatted document; save it as plain text")
    # As pasted from a chat. Lines are blanked, not dropped, so that their numbers hold.
    fenced = re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.S)
    if fenced:
        text = fenced[1] + fenced[2]
    uncommented = re.sub(r"^[ \t]*(//|#).*", "", text, flags=re.M)
    if _is_json(uncommented, suffix):
        try:
            return read_json(uncommented, shots_are_rows)
        except RequestError:
            if suffix not in _YAML_SUFFIXES:  # whose flow style starts the same way
                raise
    rows = read_yaml(text, shots_are_rows) if _is_yaml(text, suffix) else None
    if rows is None:
        rows = read_delimited(text, expected=suffix in (".csv", ".tsv", ".tab"))
    if rows is None:
        rows = read_lines(text)
    return rows


def _is_json(text: str, suffix: str) -> bool:
    """A prompt may begin `[wide shot]` or `{red|blue}`."""
    if _JSON_START.match(text):
        return True
    if suffix not in (".json", ".jsonl", ".ndjson"):
        return False
    first_line = text.lstrip().partition("\n")[0]
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(first_line), str | list)
    return _BROKEN_JSON_START.match(text) is not None


def _is_yaml(text: str, suffix: str) -> bool:
    """A prompt may begin `Close-up: a cat`."""
    lines = [line for line in text.split("\n") if line.strip() and not _YAML_PREAMBLE.match(line)]
    if not lines:
        return False
    key = _YAML_KEY.match(lines[0])
    field = field_for(key["name"]) if key else None
    if suffix in _YAML_SUFFIXES:
        if field or _YAML_COLLECTION.match(lines[0]):
            return True
        return key is not None and any(map(_is_nested, lines))
    if key:
        if field == "prompt" or (field and key["dash"]):
            return True
        opens_a_block = key["dash"] or lines[0].rstrip().endswith(":")
        if opens_a_block and len(lines) > 1 and _is_nested(lines[1]):
            return True
    return all(map(_YAML_TEXT_ITEM.match, lines))


def _is_nested(line: str) -> bool:
    return line.startswith((" ", "- "))
