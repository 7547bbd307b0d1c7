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
from mutoscope.errors import RequestError
from mutoscope.extend.folder import ClipFolder
from mutoscope.extend.origin import Continuation
from mutoscope.media.files import prepare_output
from mutoscope.media.formats import choose_format
from mutoscope.media.writers import written_path
from mutoscope.models.lookup import default_model, find_model
from mutoscope.models.lora_folder import find_lora
from mutoscope.models.resolve import resolve
from mutoscope.models.spec import ModelSpec
from mutoscope.rendering import prepare_delivery, render_to_file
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
    if request.embed_settings is None and not settings.embed_settings:
        request = request._replace(embed_settings=False)
    for lora in request.lora:
        find_lora(lora.name, settings.lora_dir, paths=True)
    name = request.model or settings.model
    if name is None:
        name = default_model(cuda=parse_devices(flags.get("device"))[0] != "cpu")
    return find_model(name, settings), request


def plan(fields: dict[str, Any], flags: dict[str, Any]) -> ResolvedRequest:
    return resolve(*checked(fields, flags))


def default_output(stem: str, request: VideoRequest, earlier: Path | None = None) -> Path:
    path = Path(f"{stem}.{request.output_format or 'mp4'}")
    if earlier and earlier.resolve() in (path.resolve(), written_path(path, choose_format(path)).resolve()):
        raise RequestError(f"would replace {earlier}, which --from names; give a name with -o", "output")
    return path


class Outputs(NamedTuple):
    video: Path
    report: Path | None
    plot: Path | None


def render_to(
    outputs: Outputs,
    model: ModelSpec,
    request: VideoRequest,
    flags: dict[str, Any],
    extend: Continuation | None = None,
    clips: ClipFolder | None = None,
) -> Report:
    """What the model or the format cannot do is refused before any weights load."""
    delivery = prepare_delivery(resolve(model, request, continuing=extend is not None), outputs.video, extend)
    for path in filter(None, (outputs.report, outputs.plot)):
        prepare_output(path)
    engine = load_engine(model, flags)
    with progress_bar() as advance:
        report = render_to_file(engine, request, outputs.video, extend=extend, resume=clips or True, on_event=advance)
    summarise(report)
    print(written_path(outputs.video, delivery.format))
    if outputs.report:
        outputs.report.write_text(json.dumps(report, indent=2) + "\n")
    if outputs.plot and report["drift"]:
        from mutoscope.media.plot import plot_drift

        plot_drift(report["drift"], outputs.plot)
    return report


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
    if "interpolation" in report:
        video += f", interpolated to {report['interpolation']['fps']:.5g} fps"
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
