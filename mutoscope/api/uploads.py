"""A client's images and videos. Any text but a data URL might be a path or a URL, and the server opens neither."""

from typing import Any

from mutoscope.errors import RequestError
from mutoscope.media.images import from_data_url
from mutoscope.request import IMAGES, VIDEOS, VideoRequest, parse_request


def parse_uploaded(fields: dict[str, Any]) -> VideoRequest:
    """A request whose images, its shots' included, are all bytes."""
    fields = _with_bytes(fields)
    if isinstance(fields.get("shots"), list):
        fields["shots"] = [_with_bytes(shot) if isinstance(shot, dict) else shot for shot in fields["shots"]]
    return parse_request(fields)


def upload(value: Any, field: str) -> bytes:
    if isinstance(value, dict):
        value = value.get("image_url")
    if isinstance(value, bytes):
        return value
    if isinstance(value, str) and value.startswith("data:"):
        return from_data_url(value, field)
    raise RequestError("must be an upload or a data URL; the server opens no path and fetches no URL", field)


def _with_bytes(fields: dict[str, Any]) -> dict[str, Any]:
    files: dict[str, Any] = {}
    for name in (*IMAGES, *VIDEOS):
        if fields.get(name) is not None:
            files[name] = upload(fields[name], name)
    references = fields.get("reference_images")
    if references is not None:
        listed = references if isinstance(references, list) else [references]
        files["reference_images"] = [upload(image, "reference_images") for image in listed]
    return fields | files
