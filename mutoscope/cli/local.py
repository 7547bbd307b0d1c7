"""What the commands that render in this process share."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from mutoscope import events
from mutoscope.extend.origin import Continuation
from mutoscope.media.files import prepare_output
from mutoscope.models.lookup import default_model, find_model
from mutoscope.models.lora_folder import find_lora
from mutoscope.models.resolve import resolve
from mutoscope.models.spec import ModelSpec
from mutoscope.rendering import render_to_file
from mutoscope.report import Report
from mutoscope.request import ResolvedRequest, VideoRequest, parse_request
from mutoscope.settings import load_settings
from mutoscope.startup import import_engine
from mutoscope.worker.devices import parse_devices

if TYPE_CHECKING:
    from mutoscope.engine import Engine

log = logging.getLogger(__name__)


def checked(fields: dict[str, Any], flags: dict[str, Any]) -> tuple[ModelSpec, VideoRequest]:
    """Find bad input before any weights load."""
    request = parse_request(fields)
    settings = load_settings(**flags)
    for lora in request.lora:
        find_lora(lora.name, settings.lora_dir, paths=True)
    name = request.model or settings.model
    if name is None:
        name = default_model(cuda=parse_devices(flags.get("device"))[0] != "cpu")
    return find_model(name, settings), request


def plan(fields: dict[str, Any], flags: dict[str, Any]) -> ResolvedRequest:
    return resolve(*checked(fields, flags))


class Outputs(NamedTuple):
    video: Path
    report: Path | None
    plot: Path | None


def render_to(
    outputs: Outputs, model: ModelSpec, request: VideoRequest, flags: dict[str, Any], extend: Continuation | None = None
) -> None:
    for path in filter(None, outputs):
        prepare_output(path)
    engine = load_engine(model, flags)
    with progress_bar() as advance:
        report = render_to_file(engine, request, outputs.video, extend=extend, on_event=advance)
    summarise(report)
    print(outputs.video)
    if outputs.report:
        outputs.report.write_text(json.dumps(report, indent=2) + "\n")
    if outputs.plot and report["drift"]:
        from mutoscope.media.plot import plot_drift

        plot_drift(report["drift"], outputs.plot)


def load_engine(model: str | ModelSpec, flags: dict[str, Any]) -> "Engine":
    return import_engine().load(model, device=flags.get("device"), **load_settings(**flags).loading())


def progress_bars() -> Progress:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    return Progress(
        *columns, console=Console(stderr=True), redirect_stdout=False, speed_estimate_period=3600, refresh_per_second=4
    )


@contextmanager
def progress_bar(label: str = "") -> Iterator[Callable[[events.Event], None]]:
    """Give a function that takes a render's events."""
    with progress_bars() as bars:
        task = bars.add_task(label, total=1)

        def advance(event: events.Event) -> None:
            if isinstance(event, events.Progress):
                bars.update(task, completed=event.fraction, description=f"{label} {event.stage}".strip())

        yield advance


def summarise(report: Report) -> None:
    settings = report["settings"]
    video = f"{settings['size']}, {report['frames']} frames, seed {settings['seed']}"
    log.info("%s, %.1f s, %s attention", video, report["timings"]["total"], report["attention"])
    if report["fidelity"]:
        log.info("%s", describe_fidelity(report["fidelity"]))
    reused = [str(shot["shot"]) for shot in report.get("shots", []) if shot["reused"]]
    if reused:
        log.info("Shots reused from an earlier run: %s.", ", ".join(reused))
    elif report.get("resumed_clips"):
        log.info("Resumed after %d saved clips.", report["resumed_clips"])
    for warning in report["warnings"]:
        log.warning("%s.", warning)
    if report["drift"]:
        for warning in report["drift"]["warnings"]:
            log.warning("Drift in %s.", warning)


def describe_fidelity(fidelity: Any) -> str:
    errors = (
        "attention error {attention_error_mean:.3f}, worst {attention_error_worst_layer:.3f} in layer {worst_layer}"
    )
    return f"density {fidelity['density']:.1%}, {errors.format(**fidelity)}"
