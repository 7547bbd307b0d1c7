"""From rows to the videos that they ask for. No weights are loaded."""

import functools
import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from mutoscope.batch.cells import beside, interpret
from mutoscope.batch.names import Template, folded, safe, short_digest, slug
from mutoscope.batch.rows import Row
from mutoscope.errors import ModelError, RequestError
from mutoscope.media.files import stamp
from mutoscope.media.images import image_bytes
from mutoscope.models.lora_folder import find_lora
from mutoscope.models.resolve import resolve
from mutoscope.models.spec import ModelSpec
from mutoscope.request import IMAGES, VideoRequest, nearest_field, problems

log = logging.getLogger(__name__)
_RIVALS = ({"size", "width", "height"}, {"seconds", "num_frames"})  # a row that sets one overrides a flag for any
_TEXTS = ("prompt", "prompts", "seed")  # what resolving leaves as it is


class Item(NamedTuple):
    where: str
    output: str  # relative to the output folder
    settings: dict[str, Any]  # the resolved request
    extra: dict[str, Any]
    digest: str  # of all that decides the video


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
        self._resolved: dict[str, tuple[dict[str, Any], str] | Exception] = {}
        self._twins: Counter[str] = Counter()
        self._indices: Counter[str] = Counter()
        self._image_digest = functools.cache(lambda source: hashlib.sha256(image_bytes(source, "image")).hexdigest())

    def plan(self, rows: list[Row]) -> list[Item]:
        """Raises one RequestError that lists every bad row."""
        items: list[Item] = []
        found: list[str] = []
        columns: dict[str, None] = {}
        for number, row in enumerate(rows, 1):
            fields, extra, wrong = interpret(row, self.folder)
            columns |= dict.fromkeys(extra)
            try:
                if not row.problem:
                    items += self._items(row.where, number, fields, extra)
            except ValidationError as error:
                named = {problem.param for problem in wrong}
                wrong += [problem for problem in problems(error) if problem.param not in named]
            except (RequestError, ModelError) as error:
                wrong.append(RequestError(str(error)))
            found += [f"{row.where}: {problem}" for problem in wrong]
        for column in columns:
            if (meant := nearest_field(column.replace(" ", "_"), 0.72)) and column not in self.template.fields:
                log.warning(
                    "The column %r is no request field, and only goes into the manifest. Did you mean %r?",
                    column,
                    meant,
                )
        if found := found or _clashes(items):
            raise RequestError(
                f"{len(found)} problem{'s' * (len(found) > 1)}, so nothing was rendered:\n  " + "\n  ".join(found)
            )
        return items

    def _items(self, where: str, number: int, fields: dict[str, Any], extra: dict[str, Any]) -> list[Item]:
        overridden = set().union(*(group for group in _RIVALS if group & fields.keys()))
        request = VideoRequest.model_validate({k: v for k, v in self.defaults.items() if k not in overridden} | fields)
        shared, files = self._resolve(request)
        # A row is known by what it says and not by where it stands, so that rows can be inserted and reordered.
        own = request.model_dump(mode="json", include=fields.keys() | {"prompt", "prompts"})
        identity = json.dumps(own | {k: Path(own[k]).name[-200:] for k in IMAGES if k in own}, sort_keys=True)
        twin, self._twins[identity] = self._twins[identity], self._twins[identity] + 1
        first_seed = request.seed
        if first_seed is None:
            first_seed = int(short_digest(json.dumps([request.prompt, request.prompts, twin])), 16) >> 1
        items, alike = [], folded(safe(request.prompt))
        for sample in range(self.samples):
            settings = shared | {
                "prompt": request.prompt,
                "prompts": request.prompts,
                "seed": (first_seed + sample) % 2**63,
            }
            names = {"slug": slug(request.prompt), "id": short_digest(f"{identity} {twin} {sample}", 10)}
            numbers = {"row": number, "sample": sample, "index": self._indices[alike]}
            self._indices[alike] += 1
            output = self.template.fill(settings | extra | names | numbers)
            digest = short_digest(json.dumps([files, *(settings[name] for name in _TEXTS)]), 32)
            items.append(Item(where, output, settings, extra, digest))
        return items

    def _resolve(self, request: VideoRequest) -> tuple[dict[str, Any], str]:
        """The settings that like rows share, and a digest of them and of the files that they name."""
        key = f"{len(request.prompts)} {request.model_dump_json(exclude=set(_TEXTS))}"
        if key not in self._resolved:
            try:
                self._resolved[key] = self._resolve_afresh(request)
            except (RequestError, ModelError) as error:
                self._resolved[key] = error
        if isinstance(found := self._resolved[key], Exception):
            raise found.with_traceback(None)
        return found

    def _resolve_afresh(self, request: VideoRequest) -> tuple[dict[str, Any], str]:
        spec = self.find_spec(request.model)
        settings = resolve(spec, request.model_copy(update={"model": None})).model_dump(mode="json")
        facts = {
            name: value
            for name, value in settings.items()
            if name not in (*_TEXTS, "priority", "lora") and value is not None
        }
        facts |= {field: self._image_digest(source) for field, source in request._images().items()}
        for lora in settings["lora"]:
            path = None if self.remote else self._lora(lora["name"])
            facts.setdefault("lora", []).append(
                lora | {"name": f"{path.name} {stamp([path])}" if path else lora["name"]}
            )
            lora["name"] = str(path.absolute()) if path else lora["name"]
        return settings, short_digest(json.dumps([facts, self.engine], sort_keys=True), 32)

    def _lora(self, name: str) -> Path:
        near = beside(name, self.folder)
        return near if os.path.isfile(near) else find_lora(name, self.lora_dir, paths=True)


def _clashes(items: list[Item]) -> list[str]:
    owners: dict[str, Item] = {}
    folders = {folded(item.output[:at]) for item in items for at, mark in enumerate(item.output) if mark == "/"}
    found = []
    for item in items:
        if (first := owners.setdefault(name := folded(item.output), item)) is not item:
            other = "another sample of it" if first.where == item.where else first.where
            found.append(f"{item.where}: name: {item.output!r} clashes with {other}; add {{index}} or {{id}} to --name")
        elif name in folders or name.startswith(("index.html/", "manifest.jsonl/")):
            found.append(f"{item.where}: name: {item.output!r} clashes with a folder or with the batch's own files")
    return found
