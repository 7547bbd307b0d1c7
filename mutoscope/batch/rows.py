"""A prompt file's rows, and what its columns mean."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from mutoscope.request import FIELDS

PROMPT_NAMES = ("prompt", "prompt_en", "text", "caption")


class Row(NamedTuple):
    where: str  # such as "line 4"
    cells: list[tuple[str, Any]]  # under the file's own names
    problem: str | None = None


@functools.lru_cache(4096)
def _squeezed(name: str) -> str:
    """Without case, spacing, or the colon or star that ends a form's label."""
    plain = unicodedata.normalize("NFKC", name).lower()
    return re.sub(r"[\s_\-\ufeff\u200b]|[:*]+\s*$", "", plain)


# A field's other aliases, such as `duration`, are left out: a data set's column of that name describes its own clip.
_COLUMNS = {_squeezed(facts.flag): field for field, facts in FIELDS.items() if facts.flag}
_COLUMNS |= {_squeezed(name): name for name in (*FIELDS, *PROMPT_NAMES)}
_COLUMNS[_squeezed("image_path")] = "input_reference"  # FastVideo's
_hidden: ContextVar[Collection[str]] = ContextVar("hidden fields", default=())


@contextmanager
def hiding(fields: Collection[str]) -> Iterator[None]:
    """Read as a version that lacked these fields did. Every guess at a file's layout goes by the names it knows."""
    token = _hidden.set(fields)
    try:
        yield
    finally:
        _hidden.reset(token)


def field_for(column: str) -> str | None:
    """The request field, or the other name for the prompt, that a column stands for."""
    field = _COLUMNS.get(_squeezed(column))
    return None if field in _hidden.get() else field


def is_hidden(column: str) -> bool:
    return _COLUMNS.get(_squeezed(column)) in _hidden.get()


def could_be_header(names: Sequence[object]) -> bool:
    """The word Shots alone is more often a title."""
    fields = {field_for(name) for name in names if isinstance(name, str)} - {None}
    return any(map(holds_prompts, names)) or ("shots" in fields and len(fields) > 1)


def holds_prompts(column: object) -> bool:
    return isinstance(column, str) and field_for(column) in (*PROMPT_NAMES, "prompts")
