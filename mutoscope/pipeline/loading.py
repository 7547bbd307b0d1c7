"""Load a checkpoint's parts with diffusers' and transformers' own loaders."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast, get_args

import diffusers
import torch
import transformers
from safetensors import SafetensorError, safe_open

from mutoscope.attention._choice import checked_kernels
from mutoscope.attention._dense import dense_backend
from mutoscope.errors import ModelError, RequestError
from mutoscope.models.hub import GATE, fetch, fetch_file, first_line, read_config, tensor_names
from mutoscope.models.memory import GIB, Offload, Workload, choose_offload
from mutoscope.models.spec import ModelSpec
from mutoscope.pipeline.lora_files import read_lora
from mutoscope.pipeline.parts import Options, Parts
from mutoscope.pipeline.residency import Residency, out_of_memory
from mutoscope.pipeline.single_file import load_single_file
from mutoscope.pipeline.text import TextEncoder
from mutoscope.pipeline.transformer import Transformer
from mutoscope.pipeline.vae import Vae
from mutoscope.request import Lora

log = logging.getLogger(__name__)


def load_parts(spec: ModelSpec, options: Options) -> Parts:
    device, dtype = options.device, options.dtype
    try:
        dense = dense_backend(options.dense_backend, device, dtype)
    except ValueError as error:
        raise RequestError(str(error), "dense_backend") from None
    available = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else math.inf
    residency = Residency(device, _pick_offload(spec, options, available))

    experts = ["transformer", "transformer_2"][: spec.experts]
    names = ["scheduler", "tokenizer", "text_encoder", "vae", *["image_encoder", "image_processor"] * spec.clip_vision]
    transformers_files = ["transformer/config.json"] if spec.weights else [f"{name}/*" for name in experts]
    folder = fetch(spec.source, [*transformers_files, *(f"{name}/*" for name in names)])
    live = spec.causal is not None  # its transformer and VAE take turns at every block
    encoder = residency.add(_load(transformers.UMT5EncoderModel, folder / "text_encoder", dtype))
    targets = ["both"] if len(spec.loras) == 1 else ["high", "low"]
    return Parts(
        spec,
        options,
        residency,
        TextEncoder(_load_tokenizer(folder / "tokenizer"), encoder, residency),
        _load_vision(folder, residency) if spec.clip_vision else None,
        [residency.add(_load_expert(folder / name, spec, options), by_blocks=True, stays=live) for name in experts],
        [(Lora(name=f.path, target=t), read_lora(fetch_file(*f))) for f, t in zip(spec.loras, targets, strict=False)],
        # Wan's VAE and CLIP are kept in fp32, as diffusers advises.
        Vae(residency.add(_load(diffusers.AutoencoderKLWan, folder / "vae", torch.float32), stays=live), residency),
        read_config(folder / "scheduler/scheduler_config.json"),
        dense,
        checked_kernels(device, dtype, spec.dims.head_size),
        available,
    )


def _pick_offload(spec: ModelSpec, options: Options, available: float) -> Offload:
    if options.offload in get_args(Offload):
        return cast(Offload, options.offload)
    if options.offload != "auto":
        raise RequestError(f"must be auto, none, model or block, not {options.offload!r}", "offload")
    work = Workload(spec.frames, spec.size[1], spec.size[0], options.dtype.itemsize, options.fp8)
    if (offload := choose_offload(spec, work, available)) != "none":
        log.info("Offloading by %s, to fit the %.0f GiB that are free.", offload, available / GIB)
    return offload


def _load_tokenizer(path: Path) -> Any:
    with _reading(path):
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    # Without its vocabulary file, transformers quietly makes a tokenizer that knows no words.
    if not any((path / name).exists() for name in tokenizer.vocab_files_names.values()):
        raise ModelError(f"{path} has no vocabulary file. Download the checkpoint again")
    return tokenizer


def _load_vision(folder: Path, residency: Residency) -> tuple[Any, Any]:
    with _reading(folder / "image_processor"):
        processor = transformers.CLIPImageProcessorPil.from_pretrained(folder / "image_processor")
    return processor, residency.add(_load(transformers.CLIPVisionModel, folder / "image_encoder", torch.float32))


def _load_expert(path: Path, spec: ModelSpec, options: Options) -> Transformer:
    if spec.weights:
        model = Transformer.adopt(load_single_file(spec.weights, read_config(path / "config.json"), options.dtype))
    else:
        model = Transformer.adopt(_load(diffusers.WanTransformer3DModel, path, options.dtype))
        _add_gates(model, path, options.dtype)
    if options.fp8:
        model.enable_layerwise_casting(torch.float8_e4m3fn, options.dtype)
    if options.compile:
        model.compile_blocks()
    return model.requires_grad_(False)


def _add_gates(model: Transformer, path: Path, dtype: torch.dtype) -> None:
    """diffusers has no place for VSA's gates, and drops them."""
    gates: dict[str, torch.Tensor] = {}
    for file, names in tensor_names(path).items():
        with safe_open(file, "pt") as tensors:
            gates |= {name: tensors.get_tensor(name).to(dtype) for name in names if GATE in name}
    if gates:
        width = model.config.num_attention_heads * model.config.attention_head_dim
        for block in model.blocks:
            block.to_gate_compress = torch.nn.Linear(width, width, device="meta")
        model.load_state_dict(gates, strict=False, assign=True)
        if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
            raise ModelError(f"{path} lacks {missing[0]}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    if not path.exists():
        raise ModelError(f"{path} is missing, so the checkpoint is incomplete. Download it again")
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        if out_of_memory(error):
            raise
        raise ModelError(f"cannot load {path}: {first_line(error)}. If it is half downloaded, fetch it again") from None


def _load(cls: Any, path: Path, dtype: torch.dtype) -> Any:
    with _reading(path):
        model, info = cls.from_pretrained(path, dtype=dtype, output_loading_info=True)
    # Both libraries fill a missing tensor with random numbers, which would render noise.
    if missing := sorted(info["missing_keys"]):
        raise ModelError(f"{path} lacks {len(missing)} tensors, such as {missing[0]}")
    return model.eval().requires_grad_(False)
