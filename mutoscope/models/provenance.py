"""What a render was made with, told by content and never by path."""

import functools
import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from mutoscope.media.footage import file_digest
from mutoscope.models.downloads import cache_folder
from mutoscope.models.hub import snapshot_of
from mutoscope.models.lookup import known_model
from mutoscope.models.lora_folder import lora_files
from mutoscope.models.sources import locate
from mutoscope.models.spec import ModelSpec
from mutoscope.options import LoadOptions
from mutoscope.options.files import WEIGHT_SUFFIXES
from mutoscope.request import VideoRequest

# They change frames, and neither name a file nor start a download.
REPEATABLE_OPTIONS = {"dtype", "fp8", "decode_dtype", "tiled_decode"}
_SAMPLES = 32
_SAMPLE_BYTES = 4096


def made_with(
    spec: ModelSpec,
    options: LoadOptions,
    request: VideoRequest,
    loras: Sequence[Path],
    continues: bool = False,
) -> dict[str, Any]:
    """`loras` are the files of the request's LoRAs."""
    listed = {path: name for name, path in lora_files(options.lora_dir).items()} if loras else {}
    return {
        "version": _version(),
        "model": model_name(spec),
        "weights": describe_weights(spec, options),
        "options": options.model_dump(include=REPEATABLE_OPTIONS, exclude_defaults=True),
        "files": {field: file_digest(source, field) for field, source in request._inputs().items()},
        "lora": [{"name": listed.get(path, path.name), "digest": weights_digest(path)} for path in loras],
        "continues": continues,
    }


def describe_weights(spec: ModelSpec, options: LoadOptions) -> dict[str, dict[str, str | None]]:
    """The user's own files and folders that the model is loaded from, by option."""
    paths = options.replacements()
    if known_model(spec.name) is None and os.path.isabs(spec.origin) and known_model(spec.origin) is None:
        paths["model"] = Path(spec.origin)
    return {
        option: {"name": path.name if path.is_file() else None, "digest": weights_digest(path)}
        for option, path in paths.items()
    }


def model_name(spec: ModelSpec) -> str | None:
    """An alias or a hub id."""
    row = known_model(spec.name) or known_model(spec.origin)
    if row:
        return row.name
    if os.path.isabs(spec.origin):
        return None
    return spec.origin


def is_downloaded(spec: ModelSpec, options: LoadOptions) -> bool:
    """Whether each of its parts is on disk. The hub is not asked."""
    sources = locate(spec, options)
    for source, name in filter(None, [*sources.components.values(), *sources.loras, sources.merged_lora]):
        folder = Path(source)
        if not folder.is_absolute():
            folder = snapshot_of(cache_folder() / f"models--{source.replace('/', '--')}")
        path = folder / name
        if not (path.is_file() or any(file.name != "config.json" for file in path.glob("*"))):
            return False
    return True


def weights_digest(path: Path) -> str | None:
    """Of a file or a folder, wherever it is copied to. Weights take too long to read whole, so they are sampled."""
    files = [path]
    if path.is_dir():
        files = [file for file in sorted(path.rglob("*")) if file.suffix in WEIGHT_SUFFIXES and file.is_file()]
    digest = hashlib.sha256()
    try:
        for file in files:
            status = file.stat()
            digest.update(_sampled(file, status.st_size, status.st_mtime_ns))
    except OSError:  # removed since it was loaded
        return None
    return digest.hexdigest()[:16]


@functools.lru_cache(256)
def _sampled(path: Path, size: int, modified: int) -> bytes:
    digest = hashlib.sha256(str(size).encode())
    step = max(_SAMPLE_BYTES, size // _SAMPLES)
    with path.open("rb") as file:
        for start in range(0, size, step):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()


@functools.cache
def _version() -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("mutoscope")
    return None
