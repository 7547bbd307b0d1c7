"""A prompt file's rows, and what its columns mean."""

import functools
import re
import unicodedata
from typing import Any, NamedTuple

from mutoscope.request import VideoRequest

PROMPT_NAMES = ("prompt", "prompt_en", "text", "caption")
# The command line's names for the fields.
_FLAGS = {
    "steps": "num_inference_steps",
    "frames": "num_frames",
    "guidance": "guidance_scale",
    "guidance_2": "guidance_scale_2",
    "image": "input_reference",
    "then": "prompts",
}
_FIELDS = {name.replace("_", ""): name for name in (*VideoRequest.model_fields, *PROMPT_NAMES)}
_FIELDS |= {flag.replace("_", ""): name for flag, name in _FLAGS.items()}


class Row(NamedTuple):
    where: str  # such as "line 4"
    cells: list[tuple[str, Any]]  # under the file's own names
    problem: str | None = None


@functools.lru_cache(4096)
def field_for(column: str) -> str | None:
    """The request field, or the other name for the prompt, that a column stands for."""
    return _FIELDS.get(re.sub(r"[\s_\-\ufeff\u200b]|[:*]+\s*$", "", unicodedata.normalize("NFKC", column).lower()))


def holds_prompts(column: object) -> bool:
    return isinstance(column, str) and field_for(column) in (*PROMPT_NAMES, "prompts")
