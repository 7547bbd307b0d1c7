import logging
import signal
import threading
from pathlib import Path
from typing import Any

from mutoscope.cli.flags import LOADING, MODEL, Flags, with_flags

log = logging.getLogger(__name__)

_DATA: Flags = {"data_dir": (Path, "--data-dir", "Jobs and videos. Default ./mutoscope-data.")}
_LISTENING: Flags = {
    "host": (str, "--host", "Default 127.0.0.1."),
    "port": (int, "--port", "Default 8000; 0 picks a free one."),
}
_WORKING: Flags = {"devices": (str, "--devices", "Such as cuda:0,cuda:1 or cpu,cpu. Default every GPU."), **LOADING}


@with_flags(flags=MODEL | _LISTENING | _DATA | _WORKING)
def serve(flags: dict[str, Any]) -> None:
    """Start the API, and one worker for each device."""
    from mutoscope.api.app import create_app, listen, serving
    from mutoscope.logs import start_logging
    from mutoscope.models.lookup import default_model, find_model
    from mutoscope.scheduler.backend import Backend
    from mutoscope.scheduler.reaper import start_reaper
    from mutoscope.settings import load_settings
    from mutoscope.worker.devices import parse_devices
    from mutoscope.worker.supervisor import Supervisor

    start_logging(server=True)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    settings = load_settings(**flags)
    devices = parse_devices(settings.devices)
    settings.model = settings.model or default_model(devices[0] != "cpu")
    spec = find_model(settings.model)
    listener = listen(settings.host, settings.port)
    backend = Backend(settings)
    start_reaper(backend)
    with serving(create_app(backend, spec), listener):
        log.info("Listening on http://%s:%d", settings.host, listener.getsockname()[1])
        Supervisor(backend, devices).run(stop)
    log.info("Stopped. Unfinished jobs stay in the queue.")
