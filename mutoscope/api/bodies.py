"""JSON and form bodies, as plain fields."""

import json
import re
from typing import Any

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mutoscope.errors import RequestError
from mutoscope.media.images import from_data_url

_STRUCTURED = ("prompts", "lora", "video", "input_reference", "last_image")
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


async def read_fields(request: Request, max_bytes: int) -> dict[str, Any]:
    """Uploads come back as bytes."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    try:
        # `curl -d '{...}'` labels JSON as a form.
        if kind not in _FORMS or (kind == _FORMS[1] and (await request.body()).lstrip().startswith(b"{")):
            return parse_object(await request.body())
        async with request.form(max_part_size=max_bytes, max_files=4) as form:
            items = form.multi_items()
            return nest([(key, await item.read() if isinstance(item, UploadFile) else item) for key, item in items])
    except ClientDisconnect:
        raise HTTPException(400, "the connection closed before the body ended") from None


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
        match = re.fullmatch(r"(\w+)(?:\[([0-9]*)\])?(?:\[(\w+)\])?", key)
        name, index, member = match.groups() if match else (key, None, None)
        if index is None and member is None:
            if name in fields:
                raise RequestError(f"given twice; write {name}[] for a list", name)
            if value not in ("", b"") or name.endswith("prompt"):  # a page's form sends what was left empty too
                fields[name] = _maybe_json(value) if name in _STRUCTURED else value
            continue
        # The openai SDK writes a list of LoRAs as it writes one object.
        holder = fields.setdefault(name, {} if index is None and name != "lora" else [])
        if isinstance(holder, dict) and index is None:
            holder[member] = value
        elif not isinstance(holder, list):
            raise RequestError("given in two different forms", name)
        elif member is None:
            holder.append(value)
        else:
            last = holder[-1] if holder and isinstance(holder[-1], dict) else None
            if last is None or (index != str(len(holder) - 1) if index else member in last):
                holder.append({})
            holder[-1][member] = value
    return fields


def _maybe_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip()[:1] in "[{" else value
    except (ValueError, RecursionError):
        return value


def upload(value: Any, field: str) -> bytes:
    """A file's bytes. Any other text might be a path or a URL, and the server opens neither."""
    value = value.get("image_url") if isinstance(value, dict) else value
    if isinstance(value, bytes):
        return value
    if isinstance(value, str) and value.startswith("data:"):
        return from_data_url(value, field)
    raise RequestError("must be an upload or a data URL; the server opens no path and fetches no URL", field)
