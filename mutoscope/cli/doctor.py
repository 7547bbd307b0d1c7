import contextlib
import platform
from importlib import metadata
from typing import Annotated

import typer


def doctor(
    model: Annotated[str | None, typer.Option(help="Estimate memory for this model alone.")] = None,
    size: Annotated[str | None, typer.Option(help="Estimate it at this size.")] = None,
    memory: Annotated[
        float | None, typer.Option(help="Plan for a GPU of this many GiB. Default this one's, or 24.")
    ] = None,
) -> None:
    """Show devices, memory, ffmpeg and back ends, and check the kernels on this machine."""
    import torch

    healthy = True
    _say("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in ("mutoscope", "torch", "diffusers", "transformers", "triton", "xformers"):
        try:
            _say(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            _say(package, "not installed")
    healthy &= _check_ffmpeg()
    for device in ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
        healthy &= _check_device(device)
    if not torch.cuda.is_available():
        _say("GPU", "none found" if torch.version.cuda else "none usable: this torch is built without CUDA")
    free = torch.cuda.mem_get_info()[0] / 2**30 if torch.cuda.is_available() else 24
    _show_memory_plans(model, size, memory or free)
    raise typer.Exit(0 if healthy else 1)


def _say(label: str, text: str) -> None:
    print(f"{label:<20}{text}", flush=True)


def _check_ffmpeg() -> bool:
    import tempfile
    from pathlib import Path

    import imageio_ffmpeg
    import numpy as np

    from mutoscope.media.video import Video

    try:
        with tempfile.TemporaryDirectory() as folder:
            Video(np.zeros((2, 16, 16, 3), np.uint8), 16, {}).save(Path(folder, "check.mp4"))
    except (RuntimeError, OSError) as error:
        _say("ffmpeg", f"FAILED: {error}")
        return False
    _say("ffmpeg", f"{imageio_ffmpeg.get_ffmpeg_version()}, writes H.264")
    return True


def _check_device(name: str) -> bool:
    import psutil
    import torch

    from mutoscope.attention.seam import BACKENDS, dense_backend, describe_kernels
    from mutoscope.pipeline.parts import pick_dtype

    device = torch.device(name)
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        what = "{}, sm_{}{}".format(torch.cuda.get_device_name(device), *torch.cuda.get_device_capability(device))
    else:
        free, total = psutil.virtual_memory().available, psutil.virtual_memory().total
        what = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    _say(name, f"{what}, memory {free / 2**30:.1f} of {total / 2**30:.1f} GiB free")
    dtype, usable = pick_dtype(None, device), []
    for backend in BACKENDS[1:]:
        with contextlib.suppress(ValueError):
            dense_backend(backend, device, dtype)
            usable.append(backend)
    _say("  dense back ends", ", ".join(usable))
    passed, lines = describe_kernels(device, dtype)
    for label, text in lines.items():
        _say(f"  {label}", text)
    return passed


def _show_memory_plans(model: str | None, size: str | None, gibibytes: float) -> None:
    from mutoscope.models.lookup import find_model
    from mutoscope.models.memory import GIB, Workload, choose_offload, needs_tiles, peak_bytes
    from mutoscope.models.table import MODELS
    from mutoscope.request import parse_request

    asked, available = parse_request({"prompt": "-", "size": size}).size, gibibytes * GIB
    print(f"\nEstimated GiB in bf16 by --offload, and what auto picks for {gibibytes:.0f} GiB:")
    _say("", f"{'size':>10}   none  model  block")
    for spec in [find_model(model)] if model else MODELS.values():
        width, height = map(int, asked.split("x")) if asked else spec.size
        work = Workload(spec.frames, height, width)
        offload = choose_offload(spec, work, available)
        tiled = needs_tiles(spec, work, offload, available)
        peaks = "".join(f"{peak_bytes(spec, work, mode, tiled) / GIB:7.1f}" for mode in ("none", "model", "block"))
        fits = peak_bytes(spec, work, offload, tiled) <= available
        _say(
            spec.name,
            f"{f'{width}x{height}':>10}{peaks}  {offload}{', tiled decoding' * tiled}{', may not fit' * (not fits)}",
        )
