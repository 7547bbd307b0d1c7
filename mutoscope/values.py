"""The types of a request's values, each with its checks."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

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


def _seed(seed: int | None) -> int | None:
    """-1 asks for one to be drawn, as in Wan's own script. Other negative ones wrap round, as in torch."""
    if seed is None or seed == -1:
        return None
    return seed % 2**64


_AnySeed = Annotated[int, Field(ge=-(2**63), le=2**64 - 1), BeforeValidator(_not_boolean)]
Text = Annotated[str, AfterValidator(_storable)]
Prompt = Annotated[Text, AfterValidator(_not_blank)]
Whole = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Side = Annotated[Whole, AfterValidator(_even)]
Seed = Annotated[_AnySeed | None, AfterValidator(_seed)]
Guidance = Annotated[float, Field(ge=0, le=100), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_not_boolean)]
Size = Annotated[str, AfterValidator(_size)]
Image = str | Path | bytes  # a path, a data URL, or an image file's bytes
