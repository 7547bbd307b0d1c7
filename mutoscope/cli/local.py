"""What the commands that render in this process share."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from mutoscope.models.lookup import default_model, find_model
from mutoscope.models.loras import find_lora
from mutoscope.models.resolve import resolve
from mutoscope.models.spec import ModelSpec
from mutoscope.request import ResolvedRequest, parse_request
from mutoscope.settings import load_settings
from mutoscope.worker.devices import parse_devices

if TYPE_CHECKING:
    from mutoscope.engine import Engine

log = logging.getLogger(__name__)


def choose_model(name: str | None, device: str | None) -> ModelSpec:
    return find_model(default_model(parse_devices(device)[0] != "cpu") if name is None else name)


def plan(fields: dict[str, Any], flags: dict[str, Any]) -> ResolvedRequest:
    """Find bad input before any weights load."""
    request, settings = parse_request(fields), load_settings(**flags)
    for lora in request.lora:
        find_lora(lora.name, settings.lora_dir, paths=True)
    return resolve(choose_model(request.model or settings.model, flags.get("device")), request)


def load_engine(model: str, flags: dict[str, Any]) -> "Engine":
    from mutoscope.engine import Engine

    return Engine.load(model, device=flags.get("device"), **load_settings(**flags).loading())


def progress_bars() -> Progress:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    return Progress(*columns, console=Console(stderr=True), redirect_stdout=False)


@contextmanager
def progress_bar(label: str = "") -> Iterator[Callable[[Any], None]]:
    """Give a function that takes a Progress event."""
    with progress_bars() as bars:
        task = bars.add_task(label, total=1)
        yield lambda event: bars.update(task, completed=event.fraction, description=f"{label} {event.stage}".strip())


def summarise(report: dict[str, Any]) -> None:
    settings, seconds = report["settings"], report["timings"]["total"]
    line = f"{settings['size']}, {settings['num_frames']} frames, seed {settings['seed']}, {seconds:.1f} s"
    log.info("%s, %s attention", line, report["attention"])
    if fidelity := report["fidelity"]:
        log.info("%s", describe_fidelity(fidelity))


def describe_fidelity(fidelity: dict[str, Any]) -> str:
    errors = (
        "attention error {attention_error_mean:.3f}, worst {attention_error_worst_layer:.3f} in layer {worst_layer}"
    )
    return f"density {fidelity['density']:.1%}, {errors.format(**fidelity)}"
