"""What a stream's client may send."""

import json
import secrets
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mutoscope.api.text_limit import MAX_TEXT_BYTES, TOO_MUCH_TEXT, text_size
from mutoscope.errors import RequestError
from mutoscope.request import FIELD_NAMES, problems
from mutoscope.values import Number, Prompt, Text

MAX_START_BYTES = 48 * 2**20  # room for an image as a data URL
MAX_OTHER_BYTES = 2**18
KINDS = ("session.start", "session.interaction", "session.playback", "session.ping", "session.stop")
Model = TypeVar("Model", bound=BaseModel)


class Refusal(Exception):
    """Becomes an `error` message."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Pacing(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    enabled: bool = True
    mode: Literal["client_playhead"] = "client_playhead"
    max_lead_ms: Number = Field(2000, ge=0, le=1e9)


class Start(BaseModel):
    """Its other fields are the request's."""

    model_config = ConfigDict(extra="allow")

    format: Literal["m4s", "jpeg"] = "m4s"
    streaming_pacing: Pacing | None = None
    extra_params: dict[str, Any] | None = None  # where vLLM-Omni's clients put some fields

    def request_fields(self) -> dict[str, Any]:
        """Under their own names, where the client used an alias such as vLLM-Omni's `image_reference`."""
        fields = (self.extra_params or {}) | (self.model_extra or {})
        return {FIELD_NAMES.get(name, name): value for name, value in fields.items()}


class _Event(BaseModel):
    prompt: Prompt


class _Interaction(BaseModel):
    event_id: Text = Field(default_factory=lambda: f"event_{secrets.token_hex(6)}", max_length=200)
    event: _Event


class Interaction(BaseModel):
    interaction: _Interaction


class Playback(BaseModel):
    position_seconds: Number = Field(ge=0, le=1e9, allow_inf_nan=False)


def parse(text: str | None, limit: int) -> tuple[str, dict[str, Any]]:
    """A message's type, and its other fields."""
    if text is None:
        raise Refusal("invalid_message", "messages must be JSON text, not binary")
    if len(text) > limit:
        raise Refusal("too_large", f"the message is over the limit of {limit} bytes")
    if text_size(text.encode(errors="replace")) > MAX_TEXT_BYTES:
        raise Refusal("too_large", TOO_MUCH_TEXT)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal("invalid_message", f"the message is not valid JSON: {error}") from None
    if not isinstance(fields, dict) or fields.get("type") not in KINDS:
        raise Refusal("invalid_message", f"a message must be a JSON object whose type is one of {', '.join(KINDS)}")
    return fields.pop("type"), fields


def read(model: type[Model], fields: dict[str, Any]) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        message = str(problems(error)[0])
        inner = error.errors()[0]["loc"][1:]
        if inner:
            message += f" (at {'.'.join(map(str, inner))})"
        raise RequestError(message) from None
