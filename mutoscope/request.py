"""The one request model: HTTP body, job payload, prompt-file row and Python argument."""

import difflib
import hashlib
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from mutoscope.errors import RequestError
from mutoscope.fields import field_table, fields_of_kind, option

MAX_SIDE = 8192


def _storable(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("must be valid Unicode text, without NUL characters")
    return text


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _even(side: int) -> int:
    if side % 2 or not 2 <= side <= MAX_SIDE:
        raise ValueError(f"width and height must be even numbers from 2 to {MAX_SIDE}, not {side}")
    return side


def _size(text: str) -> str:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX×*]\s*([0-9]{1,9})\s*", text)
    if not match:
        raise ValueError(f"must be WIDTHxHEIGHT, such as 832x480, not {text[:40]!r}")
    return "x".join(str(_even(int(side))) for side in match.groups())


Text = Annotated[str, AfterValidator(_storable)]
Prompt = Annotated[Text, AfterValidator(_not_blank)]
Whole = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Side = Annotated[Whole, AfterValidator(_even)]
Seed = Annotated[int, Field(ge=0, le=2**63 - 1), BeforeValidator(_not_boolean)]
Guidance = Annotated[float, Field(ge=0, le=100), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_not_boolean)]
Size = Annotated[str, AfterValidator(_size)]
Image = str | Path | bytes  # a path, a data URL, or an image file's bytes
SamplerName = Literal["checkpoint", "euler", "renoise"]
_TARGETS = {"all": "both", "transformer": "high", "high_noise": "high", "transformer_2": "low", "low_noise": "low"}


class Lora(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: Annotated[Prompt, BeforeValidator(lambda name: str(name) if isinstance(name, Path) else name)]
    scale: Number = Field(1.0, ge=-100, le=100)
    target: Annotated[Literal["both", "high", "low"], BeforeValidator(lambda t: _TARGETS.get(str(t), t or "both"))] = (
        "both"
    )

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        """NAME[:SCALE][:high|low]"""
        if not isinstance(value, str | Path):
            return value
        parts = re.fullmatch(r"(?P<name>.*?)(:(?P<scale>[-+]?[0-9.]+))?(:(?P<target>both|high|low))?", str(value), re.S)
        return {key: part for key, part in cast(re.Match[str], parts).groupdict().items() if part is not None}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Prompts = Annotated[list[Prompt], BeforeValidator(_listed)]
Loras = Annotated[list[Lora], BeforeValidator(_listed)]


class VideoRequest(BaseModel):
    """What to render. Unset fields take the checkpoint's defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    prompt: Prompt
    prompts: Prompts = option([], "--then", "The next clip's prompt. Repeats; the last carries on.", max_length=1000)
    negative_prompt: Text | None = option(None, "--negative-prompt", "What to steer away from.")
    model: Text | None = option(None, "--model", "Alias, hub id or folder. See `mutoscope models`.")

    size: Size | None = option(None, "--size", "WIDTHxHEIGHT, both even.", ["resolution"])
    width: Side | None = None
    height: Side | None = None
    seconds: Number | None = option(None, "--seconds", "Length in seconds.", ["duration"], gt=0, le=1e6)
    num_frames: Whole | None = option(None, "--frames", "Length in frames.", ge=1, le=10**9)
    fps: Number | None = option(None, "--fps", "Playback rate.", ge=1, le=240)

    seed: Seed | None = option(None, "--seed", "Drawn and reported when unset.")
    num_inference_steps: Whole | None = option(None, "--steps", "Denoising steps.", ge=1, le=1000)
    guidance_scale: Guidance | None = option(None, "--guidance", "Guidance scale; 1 turns it off.", ["cfg"])
    guidance_scale_2: Guidance | None = option(None, "--guidance-2", "The low-noise expert's guidance scale.")
    flow_shift: Number | None = option(None, "--flow-shift", "Shift of the noise schedule.", gt=0, le=100)
    sampler: SamplerName | None = option(None, "--sampler", "checkpoint, euler or renoise.")

    input_reference: Image | None = option(None, "--image", "The first frame.", ["image_reference"], repr=False)
    last_image: Image | None = option(None, "--last-image", "The last frame.", repr=False)
    lora: Loras = option(
        [], "--lora", "NAME[:SCALE][:high|low]: a file, or a name in --lora-dir. Repeats.", max_length=16
    )

    step_cache: bool = option(False, "--step-cache", "Skip steps that change little.")
    step_cache_threshold: Share | None = option(
        None, "--step-cache-threshold", "The relative change that --step-cache may skip."
    )
    attention: Literal["auto", "dense", "sparse"] = option("auto", "--attention", "auto, dense or sparse.")
    density: Share | None = option(None, "--density", "Share of query-key pairs computed exactly. Default 0.125.")
    attention_tolerance: Share | None = option(
        None, "--attention-tolerance", "Give more budget to heads whose error is above this."
    )
    attention_int8: bool | None = option(None, "--attention-int8", "Multiply sparse queries and keys in 8 bits.")

    drift_correction: Number = option(1.0, "--drift-correction", "From 0 (off) to 1, the default.", ge=0, le=1)
    priority: Whole = Field(0, ge=-1000, le=1000)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, Mapping):
            return fields
        for name in fields:
            if name not in cls.model_fields:
                shown = str(name)[:60].encode(errors="replace").decode()
                raise RequestError(f"unknown field; did you mean {nearest_field(shown)!r}?", shown)
        given = {name: value for name, value in fields.items() if value is not None}
        if "prompt" not in given and (prompts := _listed(given.get("prompts", []))):
            given["prompt"], *given["prompts"] = prompts
        return given

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if (self.width is None) != (self.height is None):
            raise RequestError("give both width and height, or size", "height" if self.width else "width")
        if self.size and self.width and self.size != f"{self.width}x{self.height}":
            raise RequestError(f"{self.size} disagrees with width and height; give one or the other", "size")
        return self

    def _size(self) -> str | None:
        """WIDTHxHEIGHT, in whichever form it was given."""
        if self.width:
            return f"{self.width}x{self.height}"
        return self.size

    def _replace(self, **changes: Any) -> "VideoRequest":
        """A checked copy. A change to None unsets the field."""
        return parse_request(dict(self) | changes)

    def _images(self) -> dict[str, Image]:
        return {field: source for field in IMAGES if (source := getattr(self, field)) is not None}


FIELDS = field_table(VideoRequest)
IMAGES = fields_of_kind(VideoRequest, "file")
# Every name by which a field is known, its own included.
FIELD_NAMES = {alias: field for field, facts in FIELDS.items() for alias in (*facts.aliases, field)}


class ResolvedRequest(VideoRequest):
    """A request with nothing left to the model's defaults."""

    negative_prompt: Text
    model: Text
    size: str
    width: int
    height: int
    seconds: float
    num_frames: int
    fps: float
    seed: int
    num_inference_steps: int
    guidance_scale: float
    flow_shift: float
    density: float
    sampler: SamplerName

    def _settings(self) -> dict[str, Any]:
        """As JSON, with an image's digest in place of its bytes."""
        settings = self.model_dump(mode="json", exclude=set(self._images()))
        for field, source in self._images().items():
            data = source.encode(errors="replace") if isinstance(source, str) and source.startswith("data:") else source
            settings[field] = f"sha256:{hashlib.sha256(data).hexdigest()}" if isinstance(data, bytes) else str(data)
        return settings


def draw_seed() -> int:
    return secrets.randbelow(2**31)


def rough_work(settings: Mapping[str, Any]) -> float:
    """What a resolved request's time goes with, for estimates."""
    return settings["num_inference_steps"] * settings["num_frames"] * settings["width"] * settings["height"]


def nearest_field(name: str, cutoff: float = 0.0) -> str | None:
    matches = difflib.get_close_matches(name.lower(), FIELD_NAMES, 1, cutoff)
    return FIELD_NAMES[matches[0]] if matches else None


def problems(error: ValidationError) -> list[RequestError]:
    """pydantic's findings, each naming its field and what is allowed."""
    found = []
    for item in error.errors(include_url=False):
        cause = item.get("ctx", {}).get("error")
        message = str(cause) if cause else item["msg"].replace("Input should", "must").replace("Field req", "is req")
        param = str(item["loc"][0]) if item["loc"] else None
        if param == "lora" and len(item["loc"]) > 2:
            message = f"{item['loc'][2]}: {message}"
        found.append(cause if isinstance(cause, RequestError) else RequestError(message, param))
    return found


def parse_request(fields: Mapping[str, Any]) -> VideoRequest:
    try:
        return VideoRequest.model_validate(fields)
    except ValidationError as error:
        raise problems(error)[0] from None
