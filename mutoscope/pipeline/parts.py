"""A loaded checkpoint, and the options that it was loaded with."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from mutoscope.attention.seam import Attention, Kernels
from mutoscope.errors import RequestError
from mutoscope.models.memory import Workload, needs_tiles
from mutoscope.models.spec import ModelSpec
from mutoscope.options import LoadOptions
from mutoscope.pipeline.lora.formats import LoraFile
from mutoscope.pipeline.residency import Residency
from mutoscope.pipeline.text import TextEncoder
from mutoscope.pipeline.transformer import Transformer
from mutoscope.pipeline.vae import Vae
from mutoscope.request import Lora, ResolvedRequest

_DTYPES = {
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16"], torch.float16),
}


@dataclass
class Parts:
    spec: ModelSpec
    options: LoadOptions
    device: torch.device
    dtype: torch.dtype
    residency: Residency
    text: TextEncoder
    vision: tuple[Any, Any] | None  # CLIP's processor and encoder
    experts: list[Transformer]  # the high-noise one first
    loras: list[tuple[Lora, LoraFile]]  # the spec's own
    vae: Vae
    scheduler: dict[str, Any]
    dense: Attention
    kernels: Kernels | None  # None if no sparse kernel works here
    available: float  # bytes that were free on a GPU before loading

    @property
    def gated(self) -> bool:
        """Trained with VSA."""
        return hasattr(self.experts[0].blocks[0], "to_gate_compress")

    def report(self) -> dict[str, Any]:
        """How it runs, for a render's report."""
        return {
            "device": str(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            "offload": self.residency.offload,
        }

    def fingerprint(self) -> list[Any]:
        """The options that change frames, for a saved clip's key. Append a new one only while it is in use."""
        return [str(self.dtype), self.options.fp8]

    def needs_tiles(self, request: ResolvedRequest) -> bool:
        work = Workload(request.num_frames, request.height, request.width, self.dtype.itemsize, self.options.fp8)
        return self.options.tiled_decode or needs_tiles(self.spec, work, self.residency.offload, self.available)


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
