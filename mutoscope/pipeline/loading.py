"""Load a checkpoint's parts with diffusers' and transformers' own loaders."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError, safe_open

from mutoscope.errors import ModelError
from mutoscope.models.hub import GATE, fetch, fetch_file, first_line, read_config, tensor_names
from mutoscope.models.spec import ModelSpec
from mutoscope.options import LoadOptions
from mutoscope.pipeline.lora.formats import LoraFile, read_lora
from mutoscope.pipeline.residency import out_of_memory
from mutoscope.pipeline.single_file import load_single_file
from mutoscope.pipeline.transformer import Transformer
from mutoscope.request import Lora


class CheckpointReader:
    """Reads one component at a time into host memory, so that each can go to the device before the next."""

    def __init__(self, spec: ModelSpec, options: LoadOptions, dtype: torch.dtype) -> None:
        self._spec = spec
        self._dtype = dtype
        self._experts = ["transformer", "transformer_2"][: spec.experts]
        names = ["scheduler", "tokenizer", "text_encoder", "vae"]
        if spec.clip_vision:
            names += ["image_encoder", "image_processor"]
        transformer_files = ["transformer/config.json"] if spec.weights else [f"{name}/*" for name in self._experts]
        self._folder = fetch(spec.source, [*transformer_files, *(f"{name}/*" for name in names)])

    def tokenizer(self) -> Any:
        return _load_tokenizer(self._folder / "tokenizer")

    def text_encoder(self) -> Any:
        return _load(transformers.UMT5EncoderModel, self._folder / "text_encoder", self._dtype)

    def vision(self) -> tuple[Any, Any]:
        """CLIP's processor and encoder, in fp32, as diffusers advises."""
        return _load_vision(self._folder)

    def expert(self, index: int) -> Transformer:
        return _load_expert(self._folder / self._experts[index], self._spec, self._dtype)

    def loras(self) -> list[tuple[Lora, LoraFile]]:
        """Those that the alias always applies."""
        targets = ["both"] if len(self._spec.loras) == 1 else ["high", "low"]
        pairs = zip(self._spec.loras, targets, strict=False)
        return [(Lora(name=file.path, target=target), read_lora(fetch_file(*file))) for file, target in pairs]

    def vae(self) -> Any:
        """In fp32, as diffusers advises."""
        return _load(diffusers.AutoencoderKLWan, self._folder / "vae", torch.float32)

    def scheduler(self) -> dict[str, Any]:
        return read_config(self._folder / "scheduler/scheduler_config.json")


def _load_tokenizer(path: Path) -> Any:
    with _reading(path):
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    # Without its vocabulary file, transformers quietly makes a tokenizer that knows no words.
    if not any((path / name).exists() for name in tokenizer.vocab_files_names.values()):
        raise ModelError(f"{path} has no vocabulary file. Download the checkpoint again")
    return tokenizer


def _load_vision(folder: Path) -> tuple[Any, Any]:
    with _reading(folder / "image_processor"):
        processor = transformers.CLIPImageProcessorPil.from_pretrained(folder / "image_processor")
    return processor, _load(transformers.CLIPVisionModel, folder / "image_encoder", torch.float32)


def _load_expert(path: Path, spec: ModelSpec, dtype: torch.dtype) -> Transformer:
    if spec.weights:
        model = Transformer.adopt(load_single_file(spec.weights, read_config(path / "config.json"), dtype))
    else:
        model = Transformer.adopt(_load(diffusers.WanTransformer3DModel, path, dtype))
        _add_gates(model, path, dtype)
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
