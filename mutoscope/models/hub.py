"""Checkpoint files, from a folder or the Hugging Face hub."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mutoscope.errors import ModelError

GATE = ".to_gate_compress."


def fetch(source: str, patterns: list[str]) -> Path:
    """The folder that holds `source`'s files, downloading those that match `patterns` if need be."""
    if Path(source).is_dir():
        return Path(source)
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=patterns))
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        reason = "the hub has no such model, or it is private. Check the name, or set HF_TOKEN"
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        reason = f"{first_line(error)}. Run again to resume the download, or pass a local folder as the model"
    raise ModelError(f"cannot download {source}: {reason}")


def fetch_file(source: str, path: str) -> Path:
    if not (file := fetch(source, [path]) / path).is_file():
        raise ModelError(f"{source} has no file {path}")
    return file


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise ModelError(
            f"{path} is missing: this is not a complete diffusers-format Wan checkpoint (their names end in -Diffusers)"
        ) from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {first_line(error)}") from None
    if not isinstance(config, dict):
        raise ModelError(f"cannot read {path}: it is not a JSON object")
    return config


def tensor_names(folder: Path) -> dict[Path, list[str]]:
    """Of each readable safetensors file. A damaged one is left for the loader to name."""
    names = {}
    for path in sorted(folder.glob("*.safetensors")):
        with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
            names[path] = list(file.keys())
    return names
