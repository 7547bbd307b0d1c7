"""Read a prompt file. Its content decides the format; its extension only settles what the content leaves open."""

import json
import re
from contextlib import suppress

from mutoscope.batch.rows import Row, field_for
from mutoscope.batch.tables import read_delimited, read_workbook
from mutoscope.batch.text import decode
from mutoscope.batch.trees import read_json, read_yaml
from mutoscope.errors import RequestError

MAX_BYTES = 128 * 2**20


def read_rows(data: bytes, suffix: str = "") -> list[Row]:
    if len(data) > MAX_BYTES:
        raise RequestError(f"it is over the limit of {MAX_BYTES // 2**20} MiB")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise RequestError("this is an old .xls workbook, or one with a password; save it as plain xlsx or CSV")
    rows = read_workbook(data) if data.startswith(b"PK\x03\x04") else _read_text(decode(data), suffix.lower())
    if not rows:
        raise RequestError("it has no prompts")
    return rows


def _read_text(text: str, suffix: str) -> list[Row]:
    if text.lstrip().startswith(("{\\rtf", "%PDF")):
        raise RequestError("this is a formatted document; save it as plain text")
    # As pasted from a chat. Lines are blanked, not dropped, so that their numbers hold.
    if fenced := re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.S):
        text = fenced[1] + fenced[2]
    if _is_json(uncommented := re.sub(r"^[ \t]*(//|#).*", "", text, flags=re.M), suffix):
        try:
            return read_json(uncommented)
        except RequestError:
            if suffix not in (".yaml", ".yml"):  # whose flow style starts the same way
                raise
    rows = read_yaml(text) if _is_yaml(text, suffix) else None
    if rows is None:
        rows = read_delimited(text, expected=suffix in (".csv", ".tsv", ".tab"))
    if rows is None:
        rows = [Row(f"line {n}", [("prompt", line)]) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    return rows


def _is_json(text: str, suffix: str) -> bool:
    """A prompt may begin `[wide shot]` or `{red|blue}`."""
    if re.match(r"""\s*(\[\s*)*(\{\s*["']|\{\s*\})|\s*(\[\s*)+("|\]\s*\Z)""", text):
        return True
    if suffix in (".json", ".jsonl", ".ndjson"):
        with suppress(ValueError, RecursionError):
            return isinstance(json.loads(text.lstrip().partition("\n")[0]), str | list)
        return re.match(r"\s*(\[\s*[\n{]|\{\s*(\n|\w+\s*:))", text) is not None
    return False


def _is_yaml(text: str, suffix: str) -> bool:
    lines = [line for line in text.split("\n") if line.strip() and not re.match(r"\s*#|---\s*$|%YAML", line)]
    if not lines:
        return False
    key = re.match(r"""\s*(- +)?\{? *["']?([\w -]+)["']? *:(\s|$)""", lines[0])
    if suffix in (".yaml", ".yml"):
        if re.match(r"\s*(-(\s|$)|\[\s*$|\[.*\]\s*$|[\[{\s]*\{.*:)", lines[0]):
            return True
        return bool(key and (field_for(key[2]) or any(line.startswith((" ", "- ")) for line in lines)))
    nested = len(lines) > 1 and lines[1].startswith((" ", "- "))
    if key and (
        field_for(key[2]) == "prompt"
        or (key[1] and field_for(key[2]))
        or (nested and (key[1] or lines[0].rstrip().endswith(":")))
    ):
        return True
    return all(re.match(r"""- +(["'].*["']\s*$|(?!.*(: | #))\w)""", line) for line in lines)
