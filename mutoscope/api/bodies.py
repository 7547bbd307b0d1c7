"""JSON and form bodies, as plain fields."""

import json
import re
from contextlib import suppress
from typing import Any

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mutoscope.errors import RequestError
from mutoscope.fields import fields_of_kind
from mutoscope.request import VideoRequest

_STRUCTURED = (*fields_of_kind(VideoRequest, "list", "file"), "video", "reuse")  # may be JSON in a form's field
_MULTIPART = "multipart/form-data"
_URLENCODED = "application/x-www-form-urlencoded"
_MAX_FILES = 200  # two for each of a storyboard's shots
_KEY = re.compile(r"(?P<name>\w+)(?:\[(?P<index>[0-9]*)\])?(?:\[(?P<member>\w+)\])?")


async def read_fields(request: Request, max_bytes: int) -> dict[str, Any]:
    """Uploads come back as bytes."""
    try:
        if not await _is_form(request):
            return parse_object(await request.body())
        items: list[tuple[str, Any]] = []
        async with request.form(max_part_size=max_bytes, max_files=_MAX_FILES) as form:
            for key, item in form.multi_items():
                if isinstance(item, UploadFile):
                    items.append((key, await item.read()))
                else:
                    items.append((key, item))
        return nest(items)
    except ClientDisconnect:
        raise HTTPException(400, "the connection closed before the body ended") from None


async def _is_form(request: Request) -> bool:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind == _URLENCODED:  # `curl -d '{...}'` labels JSON so
        return not (await request.body()).lstrip().startswith(b"{")
    return kind == _MULTIPART


def parse_object(text: bytes | str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError('the body must be a JSON object, such as {"prompt": "..."}')
    return fields


def nest(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Undo a form's flattening: `a[]=1`, `a[b]=1`, `a[][b]=1`, `a[0][b]=1`, or JSON in a field."""
    fields: dict[str, Any] = {}
    for key, value in items:
        match = _KEY.fullmatch(key)
        if match is None or match["name"] == key:
            _add_plain(fields, key, value)
        else:
            _add_nested(fields, match["name"], match["index"], match["member"], value)
    return fields


def _add_plain(fields: dict[str, Any], name: str, value: Any) -> None:
    if name in fields:
        raise RequestError(f"given twice; write {name}[] for a list", name)
    if value in ("", b"") and not name.endswith("prompt"):
        return  # a page's form sends what was left empty too
    fields[name] = _maybe_json(value) if name in _STRUCTURED else value


def _add_nested(fields: dict[str, Any], name: str, index: str | None, member: str | None, value: Any) -> None:
    # The openai SDK writes a list of LoRAs as it writes one object.
    is_object = index is None and name != "lora"
    holder = fields.setdefault(name, {} if is_object else [])
    if isinstance(holder, dict) and index is None:
        holder[member] = value
    elif not isinstance(holder, list):
        raise RequestError("given in two different forms", name)
    elif member is None:
        holder.append(value)
    else:
        if _starts_an_item(holder, index, member):
            holder.append({})
        holder[-1][member] = value


def _starts_an_item(items: list[Any], index: str | None, member: str) -> bool:
    if not items or not isinstance(items[-1], dict):
        return True
    if index:
        return index != str(len(items) - 1)
    return member in items[-1]


def _maybe_json(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
