"""What the commands that render in this process share."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from mutoscope.extend.folder import ClipFolder
from mutoscope.extend.run import Origin, Run
from mutoscope.media.files import discard_partials, prepare_output
from mutoscope.media.mp4 import Write, record
from mutoscope.models.lookup import default_model, find_model
from mutoscope.models.lora_folder import find_lora
from mutoscope.models.resolve import resolve
from mutoscope.models.spec import ModelSpec
from mutoscope.request import ResolvedRequest, VideoRequest, parse_request
from mutoscope.settings import load_settings
from mutoscope.worker.devices import parse_devices

if TYPE_CHECKING:
    from mutoscope.engine import Engine

log = logging.getLogger(__name__)


def choose_model(name: str | None, device: str | None) -> ModelSpec:
    return find_model(default_model(parse_devices(device)[0] != "cpu") if name is None else name)


def checked(fields: dict[str, Any], flags: dict[str, Any]) -> tuple[ModelSpec, VideoRequest]:
    """Find bad input before any weights load."""
    request, settings = parse_request(fields), load_settings(**flags)
    for lora in request.lora:
        find_lora(lora.name, settings.lora_dir, paths=True)
    return choose_model(request.model or settings.model, flags.get("device")), request


def plan(fields: dict[str, Any], flags: dict[str, Any]) -> ResolvedRequest:
    return resolve(*checked(fields, flags))


class Outputs(NamedTuple):
    video: Path
    report: Path | None
    plot: Path | None


def render_to(
    outputs: Outputs,
    writer: AbstractContextManager[Write],
    request: ResolvedRequest,
    flags: dict[str, Any],
    seeded: bool,
    origin: Origin | None = None,
) -> None:
    for path in filter(None, outputs):
        prepare_output(path)
    clips = ClipFolder(outputs.video)
    if not seeded:
        request = request.model_copy(update={"seed": clips.seed(request.prompt, request.seed)})
    events = load_engine(request.model, flags)._start(request, Run(origin, clips))
    with progress_bar() as advance:
        report = record(events, writer, advance)
    clips.clear()
    if report.get("resumed_clips"):
        discard_partials(outputs.video)
    summarise(report)
    print(outputs.video)
    if outputs.report:
        outputs.report.write_text(json.dumps(report, indent=2) + "\n")
    if outputs.plot and not report["drift"]:
        log.warning("There is nothing to plot: a causal model renders no clips.")
    elif outputs.plot:
        from mutoscope.media.plot import plot_drift

        plot_drift(report["drift"], outputs.plot)


def load_engine(model: str, flags: dict[str, Any]) -> "Engine":
    from mutoscope.engine import Engine

    return Engine.load(model, device=flags.get("device"), **load_settings(**flags).loading())


def progress_bars() -> Progress:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    return Progress(
        *columns, console=Console(stderr=True), redirect_stdout=False, speed_estimate_period=3600, refresh_per_second=4
    )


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
    if resumed := report.get("resumed_clips"):
        log.info("Resumed after %d saved clips.", resumed)
    for warning in report["drift"]["warnings"] if report["drift"] else ():
        log.warning("Drift in %s.", warning)


def describe_fidelity(fidelity: dict[str, Any]) -> str:
    errors = (
        "attention error {attention_error_mean:.3f}, worst {attention_error_worst_layer:.3f} in layer {worst_layer}"
    )
    return f"density {fidelity['density']:.1%}, {errors.format(**fidelity)}"
