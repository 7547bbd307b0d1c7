"""From a LoRA's name to its file."""

import os
from pathlib import Path

from mutoscope.errors import RequestError


def lora_files(folder: Path | None) -> dict[str, Path]:
    """The folder's LoRAs, by relative name without the extension."""
    paths = sorted(folder.rglob("*.safetensors")) if folder else []
    return {path.relative_to(str(folder)).with_suffix("").as_posix(): path for path in paths}


def find_lora(name: str, folder: Path | None, *, paths: bool) -> Path:
    """A name is looked up in the folder's listing, never joined to it. With `paths`, it may also be any file."""
    known = lora_files(folder)
    if found := known.get(name.removesuffix(".safetensors")):
        return found
    if paths:
        if os.path.isfile(path := os.path.expanduser(name)):
            return Path(path)
        raise RequestError(f"there is no file {name[:200]!r}", "lora")
    choices = f"it has {', '.join(list(known)[:30])}" if known else "it has none (the operator sets --lora-dir)"
    raise RequestError(f"this server has no LoRA {name[:80]!r}; {choices}", "lora")
