"""From rows to the videos that they ask for. No weights are loaded."""

import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from mutoscope.batch.cells import Cells, interpret
from mutoscope.batch.names import Template, folded, safe, short_digest, slug
from mutoscope.batch.resolving import LABELS, Resolver
from mutoscope.batch.rows import PROMPT_NAMES, Row, field_for
from mutoscope.errors import ModelError, RequestError
from mutoscope.media.formats import MP4, format_of
from mutoscope.models.spec import ModelSpec
from mutoscope.request import IMAGES, VideoRequest, nearest_field, problems

log = logging.getLogger(__name__)
_IMAGE_NAME = re.compile(r"\.(png|jpe?g|webp|avif|hei[cf]|bmp|tiff?)$", re.I)
# A row that sets one of a group overrides a flag for any of it.
_RIVALS = (
    {"size", "width", "height"},
    {"seconds", "num_frames"},
    {"output_fps", "enable_frame_interpolation", "frame_interpolation_exp"},
)
_GIVEN_BY_SHOTS = {"prompts", "seconds", "num_frames", *IMAGES}


class Item(NamedTuple):
    where: str
    output: str  # relative to the output folder
    settings: dict[str, Any]  # the resolved request
    extra: dict[str, Any]
    digest: str  # of all that decides the video

    @property
    def model(self) -> str:
        return self.settings["model"]


@dataclass
class Planner:
    folder: Path  # that paths in the file are relative to
    defaults: dict[str, Any]
    find_spec: Callable[[str | None], ModelSpec]
    template: Template
    samples: int = 1
    lora_dir: Path | None = None
    remote: bool = False  # LoRAs are then the server's
    engine: str = ""  # the loading options that change a video
    case_sensitive: bool = False  # whether names that differ only in case may stand side by side
    extras: Container[str] = ()  # columns that were no fields when the output folder was begun

    def __post_init__(self) -> None:
        self._resolver = Resolver(self.find_spec, self.folder, self.lora_dir, self.remote, self.engine)
        self._rows_seen: Counter[str] = Counter()  # by identity
        self._videos_seen: Counter[str] = Counter()  # by prompt

    def plan(self, rows: list[Row]) -> list[Item]:
        """Raises one RequestError that lists every bad row."""
        items: list[Item] = []
        faults: list[str] = []
        extras: dict[str, Any] = {}
        for number, row in enumerate(rows, 1):
            cells = interpret(row, self.folder, self.extras)
            extras |= cells.extra
            try:
                if not row.problem:
                    items += self._items(row.where, number, cells)
            except ValidationError as error:
                named = {problem.param for problem in cells.problems}
                cells.problems.extend(problem for problem in problems(error) if problem.param not in named)
            except (RequestError, ModelError) as error:
                cells.problems.append(RequestError(str(error)))
            faults += [f"{row.where}: {problem}" for problem in cells.problems]
        for column, value in extras.items():
            if column not in self.template.fields:
                _warn_of_extra(column, value)
        _refuse(faults)
        _refuse(_clashes(items, self._on_disk))
        self._warn_of_case(items)
        return items

    def _on_disk(self, name: str) -> str:
        """The same for two names that the disk takes for one."""
        return unicodedata.normalize("NFC", name) if self.case_sensitive else folded(name)

    def _warn_of_case(self, items: list[Item]) -> None:
        if "index" not in self.template.fields:
            return
        prompts: dict[str, Item] = {}
        for item in items:
            first = prompts.setdefault(folded(item.settings["prompt"]), item)
            if first.settings["prompt"] != item.settings["prompt"]:
                if self.case_sensitive:
                    outcome = "Their videos' names may clash when copied to Windows or macOS"
                else:
                    outcome = "This disk cannot tell such names apart, so {index} counts on from one to the other"
                log.warning("The prompts of %s and %s differ only in case. %s.", first.where, item.where, outcome)
                return

    def _items(self, where: str, number: int, cells: Cells) -> list[Item]:
        request = self._request(cells.fields)
        shared, shared_digest = self._resolver.resolve(request)
        identity = _identity(request, cells.fields)
        repeat = self._rows_seen[identity]
        self._rows_seen[identity] += 1
        first_seed = request.seed
        if first_seed is None:
            first_seed = int(short_digest(json.dumps([request.prompt, request.prompts, repeat])), 16) >> 1

        items = []
        prompt_key = self._on_disk(safe(request.prompt))
        labels = {name: getattr(request, name) for name in LABELS}
        for sample in range(self.samples):
            seed = (first_seed + sample) % 2**64
            settings = shared | labels | {"prompt": request.prompt, "prompts": request.prompts, "seed": seed}
            naming = {
                "slug": slug(request.prompt),
                "id": short_digest(f"{identity} {repeat} {sample}", 10),
                "row": number,
                "sample": sample,
                "index": self._videos_seen[prompt_key],
            }
            self._videos_seen[prompt_key] += 1
            output = self.template.fill(settings | cells.extra | naming, format_of(settings))
            digest = short_digest(json.dumps([shared_digest, request.prompt, request.prompts, seed]), 32)
            items.append(Item(where, output, settings, cells.extra, digest))
        return items

    def _request(self, fields: dict[str, Any]) -> VideoRequest:
        overridden: set[str] = set()
        for group in _RIVALS:
            if group & fields.keys():
                overridden |= group
        if "shots" in fields:
            overridden |= _GIVEN_BY_SHOTS
        defaults = {name: value for name, value in self.defaults.items() if name not in overridden}
        named = self.template.format
        if named and named != MP4:
            defaults.setdefault("output_format", named.name)
        return VideoRequest.model_validate(defaults | fields)


def _identity(request: VideoRequest, fields: dict[str, Any]) -> str:
    """A row is known by what it says and not by where it stands, so that rows can be inserted and reordered."""
    names = {field: Path(str(source)).name[-200:] for field, source in request._inputs().items()}
    said = (fields.keys() | {"prompt", "prompts"}) - set(LABELS)
    own = request._with_inputs(names).model_dump(mode="json", include=said)
    return json.dumps(own, sort_keys=True)


def _warn_of_extra(column: str, value: Any) -> None:
    field = field_for(column)
    meant = nearest_field(column.replace(" ", "_"))
    if meant == "shots" and not isinstance(value, list):  # a shot list's own column, "Shot"
        meant = None
    if field == "metadata":
        advice = "To set that field, write a JSON object, in a folder that has not had this column."
    elif field and field not in PROMPT_NAMES:
        advice = f"That is as when this folder was begun; in another, it sets {field!r}."
    elif meant:
        advice = f"Did you mean {meant!r}?"
    elif _IMAGE_NAME.search(str(value)):
        advice = "To use its images, call it 'image' or 'last_image'."
    else:
        return
    log.warning("The column %r is no request field, and only goes into the manifest. %s", column, advice)


def _refuse(faults: list[str]) -> None:
    if faults:
        count = "1 problem" if len(faults) == 1 else f"{len(faults)} problems"
        raise RequestError("\n  ".join([f"{count}, so nothing was rendered:", *faults]))


def _clashes(items: list[Item], on_disk: Callable[[str], str]) -> list[str]:
    folders = {on_disk(item.output[:at]) for item in items for at, mark in enumerate(item.output) if mark == "/"}
    owners: dict[str, Item] = {}
    found = []
    for item in items:
        name = on_disk(item.output)
        first = owners.setdefault(name, item)
        clash = f"{item.where}: name: {item.output!r} clashes with"
        if first is not item:
            other = "another sample of it" if first.where == item.where else first.where
            found.append(f"{clash} {other}; add {{index}} or {{id}} to --name")
        elif name in folders or name.startswith(("index.html/", "manifest.jsonl/")):
            found.append(f"{clash} a folder or with the batch's own files")
    return found
