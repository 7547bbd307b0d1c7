"""Load a checkpoint's parts with diffusers' and transformers' own loaders."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from mutoscope.attention._blocks import Kernels
from mutoscope.attention._choice import checked_kernels
from mutoscope.errors import ModelError, RequestError
from mutoscope.models.hub import fetch, first_line, read_config
from mutoscope.models.spec import ModelSpec
from mutoscope.pipeline.text import TextEncoder
from mutoscope.pipeline.transformer import Transformer
from mutoscope.pipeline.vae import Vae

_DTYPES = {
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16"], torch.float16),
}


@dataclass
class Parts:
    spec: ModelSpec
    device: torch.device
    dtype: torch.dtype
    text: TextEncoder
    experts: list[Transformer]  # the high-noise one first
    vae: Vae
    scheduler: dict[str, Any]
    kernels: Kernels | None  # None if no sparse kernel works here


def load_parts(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Parts:
    experts = ["transformer", "transformer_2"][: 1 if spec.boundary is None else 2]
    folder = fetch(spec.source, [f"{part}/*" for part in (*experts, "scheduler", "tokenizer", "text_encoder", "vae")])
    with _reading(folder / "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
    # Without its vocabulary file, transformers quietly makes a tokenizer that knows no words.
    if not any((folder / "tokenizer" / name).exists() for name in tokenizer.vocab_files_names.values()):
        raise ModelError(f"{folder / 'tokenizer'} has no vocabulary file. Download the checkpoint again")
    encoder = _load(transformers.UMT5EncoderModel, folder / "text_encoder", dtype).to(device)
    models = [Transformer.adopt(_load(diffusers.WanTransformer3DModel, folder / e, dtype).to(device)) for e in experts]
    return Parts(
        spec,
        device,
        dtype,
        TextEncoder(tokenizer, encoder, device),
        models,
        # Wan's VAE is kept in fp32, as its makers and diffusers advise.
        Vae(_load(diffusers.AutoencoderKLWan, folder / "vae", torch.float32).to(device), device),
        read_config(folder / "scheduler/scheduler_config.json"),
        checked_kernels(device, dtype, models[0].config.attention_head_dim),
    )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    if not path.exists():
        raise ModelError(f"{path} is missing, so the checkpoint is incomplete. Download it again")
    try:
        yield
    except (ModelError, torch.OutOfMemoryError):
        raise
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"cannot load {path}: {first_line(error)}. If it is half downloaded, fetch it again") from None


def pick_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch("cpu|cuda(:[0-9]{1,2})?", str(name)):
        raise RequestError(f"must be cpu, cuda or cuda:N, not {name!r}", "device")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise RequestError(f"there is no {device}: torch sees {torch.cuda.device_count()} GPUs", "device")
    return device


def pick_dtype(name: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if name is None:
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    if (dtype := _DTYPES.get(str(name).removeprefix("torch."))) is None:
        raise RequestError(f"must be float32, bfloat16 or float16, not {name!r}", "dtype")
    return dtype


def _load(cls: Any, path: Path, dtype: torch.dtype) -> Any:
    with _reading(path):
        model, info = cls.from_pretrained(path, dtype=dtype, output_loading_info=True)
    # Both libraries fill a missing tensor with random numbers, which would render noise.
    if missing := sorted(info["missing_keys"]):
        raise ModelError(f"{path} lacks {len(missing)} tensors, such as {missing[0]}")
    return model.eval().requires_grad_(False)
