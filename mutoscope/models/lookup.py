"""From an alias, hub id or folder to a spec."""

import difflib
import logging
import re
from dataclasses import replace
from pathlib import Path

from mutoscope.errors import ModelError
from mutoscope.models.hub import fetch, read_config
from mutoscope.models.spec import ModelSpec
from mutoscope.models.table import MODELS

log = logging.getLogger(__name__)


def default_model(cuda: bool) -> str:
    if cuda:
        return "wan2.2-5b"
    log.warning("No GPU in use, so the model is `demo`, which draws coloured shapes. Choose another with --model.")
    return "demo"


def known_model(name: str) -> ModelSpec | None:
    """The table's row for an alias or a hub id."""
    by_source = (row for row in MODELS.values() if row.source.lower() == name.lower())
    return MODELS.get(name.lower()) or next(by_source, None)


def find_model(name: str) -> ModelSpec:
    if row := known_model(name):
        return row
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        source = str(folder.resolve())
        return known_model(source) or _describe(name, source, folder)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not folder.parent.is_dir():
        return _describe(name, name, fetch(name, ["model_index.json", "*/*config.json"]))
    near = difflib.get_close_matches(name.lower(), MODELS, 1)
    hint = f"Did you mean {near[0]!r}?" if near else f"The aliases are {', '.join(MODELS)}."
    raise ModelError(f"model {name!r} is not an alias, a folder or a hub id. {hint}")


def _describe(name: str, source: str, folder: Path) -> ModelSpec:
    """A spec from the checkpoint's own configs. One shaped like a known checkpoint takes that one's defaults."""
    index = read_config(folder / "model_index.json")
    if not str(index.get("_class_name")).startswith("Wan"):
        raise ModelError(f"{name} is a {index.get('_class_name')}, not a Wan checkpoint")
    dit, vae = read_config(folder / "transformer/config.json"), read_config(folder / "vae/config.json")
    scheduler = read_config(folder / "scheduler/scheduler_config.json")
    if dit.get("_class_name") != "WanTransformer3DModel":
        raise ModelError(f"{name} has a {dit.get('_class_name')}; only WanTransformer3DModel is supported")

    shape = (dit.get("num_attention_heads"), dit.get("num_layers"), dit.get("in_channels", 16))
    boundary = index.get("boundary_ratio")
    alike = (row for row in MODELS.values() if row.shape == shape and (row.boundary is None) == (boundary is None))
    plain = ModelSpec(name, source, shift=scheduler.get("flow_shift", scheduler.get("shift", 1.0)))
    return replace(
        next(alike, plain),
        name=name,
        source=source,
        stride=(vae.get("scale_factor_temporal") or 4, vae.get("scale_factor_spatial") or 8),
        boundary=boundary,
        image="latent" if index.get("expand_timesteps") else "channels" if shape[2] > vae.get("z_dim", 16) else "none",
    )
