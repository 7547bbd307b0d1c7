"""A loaded checkpoint, and the options that it was loaded with."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mutoscope.attention._blocks import Kernels
from mutoscope.attention._seam import Attention
from mutoscope.errors import RequestError
from mutoscope.models.memory import Workload, needs_tiles
from mutoscope.models.spec import ModelSpec
from mutoscope.pipeline.lora_files import LoraFile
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


class Options(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    offload: str = "auto"
    fp8: bool = False
    tiled_decode: bool = False
    compile: bool = False
    dense_backend: str = "auto"


@dataclass
class Parts:
    spec: ModelSpec
    options: Options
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
    def device(self) -> torch.device:
        return self.options.device

    @property
    def dtype(self) -> torch.dtype:
        return self.options.dtype

    @property
    def gated(self) -> bool:
        """Trained with VSA."""
        return hasattr(self.experts[0].blocks[0], "to_gate_compress")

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
