"""JSON and form bodies, as plain fields."""

import json
import re
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import IO, Any, NamedTuple

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import FormData, Headers, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import FormParser, MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from mutoscope.api.text_limit import FILE_KEYS, MAX_TEXT_BYTES, TOO_MUCH_TEXT, text_size
from mutoscope.errors import RequestError
from mutoscope.fields import fields_of_kind
from mutoscope.request import VideoRequest

_STRUCTURED = (*fields_of_kind(VideoRequest, "list", "file"), "video", "reuse", "from")  # may be JSON in a form's field
_MULTIPART = "multipart/form-data"
_URLENCODED = "application/x-www-form-urlencoded"
_MAX_FILES = 200  # two for each of a storyboard's shots
_KEY = re.compile(r"(?P<name>\w+)(?:\[(?P<index>[0-9]*)\])?(?:\[(?P<member>\w+)\])?")
_KEPT_IN_MEMORY = 2**18


class Body(NamedTuple):
    headers: Headers
    file: IO[bytes]
    size: int

    @property
    def is_large(self) -> bool:
        return self.size > _KEPT_IN_MEMORY


@asynccontextmanager
async def spooled(request: Request) -> AsyncIterator[Body]:
    """A large body goes to disk, so that uploads that are slow, or that wait their turn, hold no memory."""
    with tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY) as file:
        try:
            async for piece in request.stream():
                file.write(piece)
        except ClientDisconnect:
            raise HTTPException(400, "the connection closed before the body ended") from None
        yield Body(request.headers, file, file.tell())


async def read_fields(body: Body) -> dict[str, Any]:
    """Uploads come back as bytes."""
    kind = body.headers.get("content-type", "").partition(";")[0].strip().lower()
    body.file.seek(0)
    starts_as_json = body.file.read(1024).lstrip().startswith(b"{")  # `curl -d '{...}'` labels JSON as a form
    body.file.seek(0)
    if kind == _MULTIPART:
        parser = MultiPartParser(body.headers, _pieces(body), max_files=_MAX_FILES, max_part_size=body.size)
        return await _read_form(parser)
    if kind == _URLENCODED and not starts_as_json:
        _limit_text(body.size)  # all of it has to be unescaped
        return await _read_form(FormParser(body.headers, _pieces(body), max_part_size=body.size))
    if body.is_large:
        return await run_in_threadpool(_read_json, body)
    return _read_json(body)


def _read_json(body: Body) -> dict[str, Any]:
    text = body.file.read(body.size)
    _limit_text(text_size(text))
    return parse_object(text)


async def _pieces(body: Body) -> AsyncGenerator[bytes, None]:
    while piece := await run_in_threadpool(body.file.read, _KEPT_IN_MEMORY):
        yield piece
    yield b""  # which tells a parser that the body has ended


async def _read_form(parser: MultiPartParser | FormParser) -> dict[str, Any]:
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, error.message) from None
    try:
        return await run_in_threadpool(_form_fields, form)
    finally:
        await form.close()


def _form_fields(form: FormData) -> dict[str, Any]:
    items: list[tuple[str, Any]] = []
    size = 0
    for key, item in form.multi_items():
        value = item.file.read() if isinstance(item, UploadFile) else item
        size += len(key) + _size_as_text(key, value)
        _limit_text(size)
        items.append((key, value))
    return nest(items)


def _size_as_text(key: str, value: str | bytes) -> int:
    innermost_name = re.sub(r"\[[0-9]*\]$", "", key).rstrip("]").rpartition("[")[2]
    is_file = isinstance(value, bytes) or value.startswith("data:")
    if is_file and innermost_name in FILE_KEYS:
        return 0
    return text_size(value if isinstance(value, bytes) else value.encode(errors="replace"))


def _limit_text(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise HTTPException(413, TOO_MUCH_TEXT)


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
