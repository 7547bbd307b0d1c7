"""From an alias, hub id or folder to a spec."""

import difflib
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from mutoscope.errors import ModelError, RequestError
from mutoscope.models.hub import GATE, fetch, read_config, tensor_names
from mutoscope.models.spec import Dims, ModelSpec
from mutoscope.models.table import FASTWAN_LEVELS, MODELS
from mutoscope.options.files import FileOptions

log = logging.getLogger(__name__)


def default_model(cuda: bool) -> str:
    if cuda:
        return "wan2.2-5b"
    log.warning("No GPU in use, so the model is `demo`, which draws coloured shapes. Choose another with --model.")
    return "demo"


def known_model(name: str) -> ModelSpec | None:
    """The table's row for an alias or a hub id."""
    by_source = (row for row in MODELS.values() if row.origin.lower() == name.lower())
    return MODELS.get(name.lower()) or next(by_source, None)


def served_as(spec: ModelSpec, name: str | None) -> ModelSpec:
    """The spec under the id that clients see."""
    if name is None or name == spec.name:
        return spec
    if known_model(name):
        raise RequestError(f"{name!r} is the name of a known checkpoint; choose one of your own", "served_model_name")
    return replace(spec, name=name)


def find_model(name: str, options: FileOptions | None = None) -> ModelSpec:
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

    vae_channels, boundary = vae.get("z_dim", 16), index.get("boundary_ratio")
    keys = ("num_attention_heads", "num_layers", "ffn_dim", "in_channels", "attention_head_dim", "text_dim")
    dims = Dims(*(dit.get(key, usual) for key, usual in zip(keys, MODELS["wan2.1-14b"].dims, strict=True)))
    channels, clip_vision = dims.channels > vae_channels, dit.get("image_dim") is not None
    two_images = dit.get("pos_embed_seq_len") is not None
    found: dict[str, Any] = {
        "dims": dims,
        "stride": (vae.get("scale_factor_temporal") or 4, vae.get("scale_factor_spatial") or 8),
        "image": "latent" if index.get("expand_timesteps") else "channels" if channels else "none",
        "last_image": "required" if two_images else "optional" if channels and not clip_vision else "none",
        "clip_vision": clip_vision,
    }
    spec = ModelSpec(name, source, dims, shift=scheduler.get("flow_shift", scheduler.get("shift", 1.0)))
    if _has_gates(folder / "transformer"):
        spec = replace(spec, density=0.2)
    if "DMD" in index["_class_name"] or spec.density == 0.2:
        spec = replace(spec, sampler="renoise", levels=FASTWAN_LEVELS, steps=3, guidance=1.0)

    def kind(row: ModelSpec) -> tuple[Any, ...]:
        return row.dims, row.last_image, row.experts, row.sampler

    wanted = kind(replace(spec, boundary=boundary, **found))
    shaped = [row for row in MODELS.values() if row.dims == dims and not row.loras and not row.weights]
    # Some differ only in their weights; the folder's name may tell them apart.
    named = [row for row in shaped if Path(row.source).name.lower() in source.lower()]
    alike = named or [row for row in shaped if kind(row) == wanted]
    return replace(alike[0] if alike else spec, name=name, source=source, boundary=boundary, **found)


def _has_gates(folder: Path) -> bool:
    """Whether it was trained with VSA."""
    return any(GATE in key for keys in tensor_names(folder).values() for key in keys)
