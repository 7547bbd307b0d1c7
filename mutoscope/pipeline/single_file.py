"""A transformer from one file, as Self-Forcing and its descendants publish theirs."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mutoscope.errors import ModelError, RequestError
from mutoscope.models.hub import fetch_file, first_line
from mutoscope.models.spec import Weights
from mutoscope.pipeline.lora.formats import LoraFile, match


def load_single_file(weights: Weights, config: dict[str, Any], dtype: torch.dtype) -> Any:
    path = fetch_file(*weights.file)
    state = _read(path, weights.key)
    if any(".self_attn." in name for name in state):
        state = convert_wan_transformer_to_diffusers(state)
    with init_empty_weights():
        model = WanTransformer3DModel.from_config(config)
    try:
        model.load_state_dict(state, strict=True, assign=True)
    except RuntimeError as error:
        raise ModelError(f"{path} does not fit the model: {' '.join(str(error).split())[:300]}") from None
    model.requires_grad_(False)
    if weights.lora:
        _merge(model, fetch_file(*weights.lora))
    for name, parameter in model.named_parameters():
        wide = any(part in model._keep_in_fp32_modules for part in name.split("."))
        parameter.data = parameter.data.to(torch.float32 if wide else dtype)
    return model.eval()


def _read(path: Path, key: str) -> dict[str, Tensor]:
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        raise ModelError(f"cannot load {path}: {first_line(error)}. If it is half downloaded, fetch it again") from None
    state = state.get(key, state) if isinstance(state, dict) else None
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise ModelError(f"{path} has no weights under {key!r}")
    return {re.sub(r"^model\.", "", name.replace("_fsdp_wrapped_module.", "")): value for name, value in state.items()}


def _merge(model: Any, path: Path) -> None:
    """For good: at rank 256, running it beside the weights would add a third to every product."""
    file = LoraFile(_read(path, "generator_lora"), {})
    try:
        deltas, used = match(file, model, 0, path.name)
    except RequestError as error:
        raise ModelError(str(error)) from None
    for name, delta in deltas.items():
        if delta.up is None or delta.down is None:
            raise ModelError(f"{path} is not a plain LoRA at {name}")
        weight = model.get_submodule(name).weight
        weight.data = torch.addmm(weight.float(), delta.up.float(), delta.down.float(), alpha=delta.gain)
    if unused := sorted(file.tensors.keys() - used):
        raise ModelError(f"{path} has {len(unused)} keys that match nothing, such as {unused[0]}")
