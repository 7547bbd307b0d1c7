"""Plain text: a prompt a line, with musubi-tuner's comments and inline options."""

import logging
import re
from typing import Any

from mutoscope.batch.rows import Row, field_for

log = logging.getLogger(__name__)
_OPTION_START = re.compile(r"\s+--(?=[A-Za-z])")
_MUSUBI_OPTIONS = {
    "w": "width",
    "h": "height",
    "f": "num_frames",
    "d": "seed",
    "s": "num_inference_steps",
    "g": "guidance_scale",
    "l": "guidance_scale",
    "fs": "flow_shift",
    "i": "input_reference",
    "ei": "last_image",
    "n": "negative_prompt",
}


def read_lines(text: str) -> list[Row]:
    lines = [(f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    cells = {where: _with_options(line) for where, line in lines}
    # A prompt may begin "#1 fan" or with a hashtag, but not in a file that is plainly musubi-tuner's.
    comment = re.compile(r"\s*#" if any(cells.values()) else r"\s*#(\s|#|$)")
    rows = []
    comments = []
    unread = []
    for where, line in lines:
        if comment.match(line):
            comments.append(where)
            continue
        if not cells[where] and _OPTION_START.search(line):
            unread.append(where)
        rows.append(Row(where, cells[where] or [("prompt", line)]))
    if comments:
        log.info("Skipped as comments: %s.", _listed(comments))
    if unread:
        known = " ".join(f"--{name}" for name in _MUSUBI_OPTIONS)
        log.warning("Unknown options stay in the prompt's text: %s. Known are %s, and flags.", _listed(unread), known)
    return rows


def _with_options(line: str) -> list[tuple[str, Any]] | None:
    """The cells of `a fox --w 832 --h 480`. None if it has no options, or one that is not known."""
    prompt, *options = _OPTION_START.split(line)
    if not options:
        return None
    cells: list[tuple[str, Any]] = [("prompt", prompt)]
    for option in options:
        name, _, value = option.partition(" ")
        field = _MUSUBI_OPTIONS.get(name) or field_for(name)
        if field is None:
            return None
        cells.append((field, value.strip() or True))  # as a switch has no value
    return cells


def _listed(places: list[str]) -> str:
    if len(places) > 3:
        return f"{', '.join(places[:3])} and {len(places) - 3} more"
    return ", ".join(places)
