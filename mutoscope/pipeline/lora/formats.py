"""Read LoRA files in diffusers', Wan's own and Kohya's key layouts, and match them to a model's modules."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mutoscope.errors import RequestError

# diffusers' names, and Wan's own.
_WAN_NAMES = (
    ("condition_embedder.time_embedder.linear_1", "time_embedding.0"),
    ("condition_embedder.time_embedder.linear_2", "time_embedding.2"),
    ("condition_embedder.text_embedder.linear_1", "text_embedding.0"),
    ("condition_embedder.text_embedder.linear_2", "text_embedding.2"),
    ("condition_embedder.time_proj", "time_projection.1"),
    ("condition_embedder.image_embedder.norm1", "img_emb.proj.0"),
    ("condition_embedder.image_embedder.ff.net.0.proj", "img_emb.proj.1"),
    ("condition_embedder.image_embedder.ff.net.2", "img_emb.proj.3"),
    ("condition_embedder.image_embedder.norm2", "img_emb.proj.4"),
    *(("attn1", "self_attn"), ("attn2", "cross_attn"), ("to_out.0", "o"), ("to_q", "q"), ("to_k", "k"), ("to_v", "v")),
    *(("add_k_proj", "k_img"), ("add_v_proj", "v_img"), ("norm_added_k", "norm_k_img"), ("norm2", "norm3")),
    *(("ffn.net.0.proj", "ffn.0"), ("ffn.net.2", "ffn.2"), ("proj_out", "head.head")),
)
_KEY = re.compile(
    r"(?:(?:diffusion_model|base_model|model|pipe|dit|transformer|(?P<low>transformer_2))\.|lora_unet_+)*(?P<module>.+?)\."
    r"(?:(?P<down>lora_A|lora[._]down)|(?P<up>lora_B|lora[._]up)|(?P<other>alpha|diff|diff_b))(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)


class Delta(NamedTuple):
    """What one LoRA adds to one module."""

    down: Tensor | None
    up: Tensor | None
    gain: float  # alpha over rank
    weight: Tensor | None
    bias: Tensor | None


class LoraFile(NamedTuple):
    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any]  # diffusers keeps alpha here, not in tensors


def wan_name(name: str) -> str:
    for ours, theirs in _WAN_NAMES:
        name = name.replace(ours, theirs)
    return name


def read_lora(path: Path) -> LoraFile:
    try:
        with safe_open(path, "pt") as file:
            tensors, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise RequestError(f"{path.name} is not a whole safetensors file: {error}", "lora") from None
    config = {}
    with suppress(KeyError, ValueError, AttributeError):
        config = {key.split(".", 1)[-1]: value for key, value in json.loads(metadata["lora_adapter_metadata"]).items()}
    return LoraFile(tensors, config)


def match(file: LoraFile, model: Any, expert: int, name: str) -> tuple[dict[str, Delta], set[str]]:
    """The deltas by module path, and the keys that went into them."""
    modules = {path: module for path, module in model.named_modules() if getattr(module, "weight", None) is not None}
    paths = {alias.replace(".", "_"): path for path in modules for alias in (path, wan_name(path))}
    parsed = {key: found for key in file.tensors if (found := _KEY.fullmatch(key.replace("._fsdp_wrapped_module", "")))}
    by_expert = any(found["low"] for found in parsed.values())
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key, found in parsed.items():
        path = paths.get(found["module"].replace(".", "_"))
        if path and not (by_expert and bool(found["low"]) != bool(expert)):
            groups[path]["up_bias" if found["bias"] else found["other"] or ("down" if found["down"] else "up")] = key

    deltas, used = {}, set()
    for path, keys in groups.items():
        if not {"down", "up"} <= keys.keys():  # half a pair is no use
            keys = {role: key for role, key in keys.items() if role.startswith("diff")}
        if keys:
            parts = {role: file.tensors[key] for role, key in keys.items()}
            deltas[path] = _delta(parts, modules[path].weight.shape, _config_gain(file.config, path), f"{name}: {path}")
            used |= set(keys.values())
    return deltas, used


def _config_gain(config: Mapping[str, Any], path: str) -> tuple[float | None, float]:
    """Alpha, and the power of the rank that divides it."""
    special = (alpha for end, alpha in (config.get("alpha_pattern") or {}).items() if f".{path}".endswith(f".{end}"))
    return next(special, config.get("lora_alpha")), 0.5 if config.get("use_rslora") else 1.0


def _delta(parts: dict[str, Tensor], shape: Any, config: tuple[float | None, float], where: str) -> Delta:
    rank = len(parts["down"]) if "down" in parts and parts["down"].ndim else 1
    wanted = {"down": (rank, *shape[1:]), "up": (shape[0], rank), "diff": tuple(shape), "alpha": ()}
    for role, tensor in parts.items():
        fits = wanted.get(role, (shape[0],))
        if [n for n in tensor.shape if n != 1] != [n for n in fits if n != 1] or (role == "down" and len(shape) == 1):
            raise RequestError(
                f"{where} is {list(tensor.shape)}, not {list(fits)}: it was made for another model", "lora"
            )
        parts[role] = tensor.reshape(fits)
    alpha = float(parts["alpha"]) if "alpha" in parts else config[0]
    gain = 1.0 if alpha is None else alpha / rank ** config[1]
    biases = [factor * parts[role].float() for role, factor in (("diff_b", 1), ("up_bias", gain)) if role in parts]
    return Delta(
        parts.get("down"), parts.get("up"), gain, parts.get("diff"), sum(biases[1:], biases[0]) if biases else None
    )
