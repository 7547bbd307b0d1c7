"""JSON, JSON Lines and YAML."""

import json
import re
from typing import Any

import yaml

from mutoscope.batch.rows import Row, field_for, holds_prompts
from mutoscope.errors import RequestError

_SPACE = re.compile(r"[\s,]*")
_HINT = "Indent with spaces, and quote a prompt that holds a colon"
_MAX_NODES = 2_000_000  # aliases can make a small file enormous


class _Pairs(dict[str, Any]):
    """A mapping that remembers its line, and a key that it was given twice."""

    line: int | None = None
    twice: str | None = None

    @classmethod
    def of(cls, pairs: list[tuple[str, Any]]) -> "_Pairs":
        mapping = cls(pairs)
        if len(mapping) < len(pairs):
            keys = [key for key, _ in pairs]
            mapping.twice = next(key for key in mapping if keys.count(key) > 1)
        return mapping


_JSON = json.JSONDecoder(object_pairs_hook=_Pairs.of, strict=False)


def read_json(text: str) -> list[Row]:
    """An array, one object, or values one after another. A bad line of JSON Lines is one bad row."""
    items: list[tuple[str, Any]] = []
    at, line = len(text) - len(text.lstrip()), 1
    seen, array = 0, text.lstrip().startswith("[") and not re.match(r"\s*\[[^\n]*\][ \t]*\n\s*\[", text)
    at += array
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, seen = line + text.count("\n", seen, at), at
        if array and text[at] == "]":
            if text[at + 1 :].strip():
                raise RequestError(f"line {line}: there is more after the JSON array's end")
            return [row for where, item in items for row in _rows(where, item)]
        try:
            item, at = _JSON.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            item = RequestError(f"not valid JSON: {getattr(error, 'msg', 'it is nested too deeply')}")
            if array or not re.compile(r"[^\n]*(\n\s*)*(\n\{|\Z)").match(text, at):
                raise RequestError(f"line {getattr(error, 'lineno', line)}: {item}") from None
            at = (text + "\n").index("\n", at)
        items.append((f"line {line}", item))
    if array:
        raise RequestError(f"line {line}: the JSON array is never closed")
    return [row for where, item in items for row in _rows(where, item, whole=len(items) == 1)]


def read_yaml(text: str) -> list[Row] | None:
    """None if it is only a run of text. Values stay text, so that `no` and `1:30` are what they seem."""
    try:
        # The C parser recurses without a limit.
        loader = (
            yaml.BaseLoader if re.search(r"([\[{]\s*|- ){100}", text) else getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        )
        documents = list(yaml.compose_all(text, loader))
        if all(isinstance(node, yaml.ScalarNode) for node in documents):
            return None
        budget, rows = [_MAX_NODES], []
        for document in documents:
            listed = isinstance(document, yaml.SequenceNode)
            for node in document.value if listed else [document]:
                rows += _rows(f"line {node.start_mark.line + 1}", _value(node, budget), whole=not listed)
        return rows
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        reason = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise RequestError(f"{f'line {mark.line + 1}: ' if mark else ''}not valid YAML: {reason}. {_HINT}") from None
    except RecursionError:
        raise RequestError("the YAML is nested too deeply, or refers to itself") from None


def _value(node: Any, budget: list[int]) -> Any:
    budget[0] -= 1
    if budget[0] < 0:
        raise RequestError(f"the YAML expands to over {_MAX_NODES} values")
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in ("", "~", "null", "Null", "NULL") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, budget) for item in node.value]
    mapping = _Pairs.of([(str(key.value), _value(item, budget)) for key, item in node.value])
    mapping.line, merged = node.start_mark.line + 1, mapping.pop("<<", [])
    for other in merged if isinstance(merged, list) else [merged]:
        mapping.update(
            {key: item for key, item in other.items() if key not in mapping} if isinstance(other, dict) else {}
        )
    return mapping


def _rows(where: str, item: Any, whole: bool = False) -> list[Row]:
    """`whole` says that the item is all of the file, and so may only wrap the rows."""
    if item is None or item == {} or (isinstance(item, str) and not item.strip()):
        return []
    if isinstance(item, RequestError):
        return [Row(where, [], str(item))]
    if not isinstance(item, _Pairs):
        return [Row(where, [("prompts" if isinstance(item, list) else "prompt", item)])]
    if whole and (key := _wrapped(item)):
        return _unwrapped(item, key)
    return [Row(where, list(item.items()), item.twice and f"{item.twice}: is given twice")]


def _wrapped(mapping: _Pairs) -> str | None:
    """The key that holds the rows. `prompts` with plain texts is no such key: it is one chained video."""
    lists = {key: items for key, items in mapping.items() if isinstance(items, list) and field_for(key) != "lora"}
    keys = [
        key for key, items in lists.items() if any(isinstance(i, dict) and any(map(holds_prompts, i)) for i in items)
    ]
    if not keys and not any(map(holds_prompts, mapping)):
        keys = list(lists)
    if len(keys) > 1:
        raise RequestError(f"both {keys[0]!r} and {keys[1]!r} hold a list of rows; keep one")
    return keys[0] if keys else None


def _unwrapped(mapping: _Pairs, key: str) -> list[Row]:
    """Fields beside the list, or under `defaults`, apply to each row."""
    defaults = mapping.get("defaults")
    shared = [(name, value) for name, value in mapping.items() if name != key and field_for(name)]
    shared += defaults.items() if isinstance(defaults, dict) else ()
    rows = []
    for number, item in enumerate(mapping[key], 1):
        for row in _rows(f"line {item.line}" if getattr(item, "line", None) else f"item {number} of {key!r}", item):
            own = {field_for(name) or name for name, _ in row.cells}
            rows.append(
                row._replace(cells=row.cells + [pair for pair in shared if (field_for(pair[0]) or pair[0]) not in own])
            )
    return rows
