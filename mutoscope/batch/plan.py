"""From rows to the videos that they ask for. No weights are loaded."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from mutoscope.batch.cells import Cells, interpret
from mutoscope.batch.names import Template, folded, safe, short_digest, slug
from mutoscope.batch.resolving import Resolver
from mutoscope.batch.rows import Row
from mutoscope.errors import ModelError, RequestError
from mutoscope.models.spec import ModelSpec
from mutoscope.request import IMAGES, VideoRequest, nearest_field, problems

log = logging.getLogger(__name__)
# A row that sets one of a group overrides a flag for any of it.
_RIVALS = ({"size", "width", "height"}, {"seconds", "num_frames"})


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
            cells = interpret(row, self.folder)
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
        _warn_of_extras(column for column in extras if column not in self.template.fields)
        _refuse(faults)
        _refuse(_clashes(items))
        return items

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
        prompt_key = folded(safe(request.prompt))
        for sample in range(self.samples):
            seed = (first_seed + sample) % 2**63
            settings = shared | {"prompt": request.prompt, "prompts": request.prompts, "seed": seed}
            naming = {
                "slug": slug(request.prompt),
                "id": short_digest(f"{identity} {repeat} {sample}", 10),
                "row": number,
                "sample": sample,
                "index": self._videos_seen[prompt_key],
            }
            self._videos_seen[prompt_key] += 1
            output = self.template.fill(settings | cells.extra | naming)
            digest = short_digest(json.dumps([shared_digest, request.prompt, request.prompts, seed]), 32)
            items.append(Item(where, output, settings, cells.extra, digest))
        return items

    def _request(self, fields: dict[str, Any]) -> VideoRequest:
        overridden: set[str] = set()
        for group in _RIVALS:
            if group & fields.keys():
                overridden |= group
        defaults = {name: value for name, value in self.defaults.items() if name not in overridden}
        return VideoRequest.model_validate(defaults | fields)


def _identity(request: VideoRequest, fields: dict[str, Any]) -> str:
    """A row is known by what it says and not by where it stands, so that rows can be inserted and reordered."""
    own = request.model_dump(mode="json", include=fields.keys() | {"prompt", "prompts"})
    for field in own.keys() & IMAGES:
        own[field] = Path(own[field]).name[-200:]
    return json.dumps(own, sort_keys=True)


def _warn_of_extras(columns: Iterable[str]) -> None:
    for column in columns:
        meant = nearest_field(column.replace(" ", "_"), 0.72)
        if meant:
            log.warning(
                "The column %r is no request field, and only goes into the manifest. Did you mean %r?", column, meant
            )


def _refuse(faults: list[str]) -> None:
    if faults:
        count = "1 problem" if len(faults) == 1 else f"{len(faults)} problems"
        raise RequestError("\n  ".join([f"{count}, so nothing was rendered:", *faults]))


def _clashes(items: list[Item]) -> list[str]:
    folders = {folded(item.output[:at]) for item in items for at, mark in enumerate(item.output) if mark == "/"}
    owners: dict[str, Item] = {}
    found = []
    for item in items:
        name = folded(item.output)
        first = owners.setdefault(name, item)
        clash = f"{item.where}: name: {item.output!r} clashes with"
        if first is not item:
            other = "another sample of it" if first.where == item.where else first.where
            found.append(f"{clash} {other}; add {{index}} or {{id}} to --name")
        elif name in folders or name.startswith(("index.html/", "manifest.jsonl/")):
            found.append(f"{clash} a folder or with the batch's own files")
    return found
