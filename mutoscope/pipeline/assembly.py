"""Put a checkpoint's components on the device, as the options ask."""

import logging
import math
from typing import cast, get_args

import torch

from mutoscope.attention.seam import checked_kernels, dense_backend
from mutoscope.errors import RequestError
from mutoscope.models.memory import GIB, Offload, Workload, choose_offload
from mutoscope.models.spec import ModelSpec
from mutoscope.options import LoadOptions
from mutoscope.pipeline.fp8 import quantize_linears
from mutoscope.pipeline.loading import CheckpointReader
from mutoscope.pipeline.parts import Parts, pick_dtype
from mutoscope.pipeline.residency import Residency
from mutoscope.pipeline.text import TextEncoder
from mutoscope.pipeline.vae import Vae

log = logging.getLogger(__name__)


def load_parts(spec: ModelSpec, options: LoadOptions, device: torch.device) -> Parts:
    dtype = pick_dtype(options.dtype, device)
    try:
        dense = dense_backend(options.dense_backend, device, dtype)
    except ValueError as error:
        raise RequestError(str(error), "dense_backend") from None
    available = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else math.inf
    residency = Residency(device, _pick_offload(spec, options, dtype, available))
    reader = CheckpointReader(spec, options, dtype)
    live = spec.causal is not None  # its transformer and VAE take turns at every block

    text = TextEncoder(reader.tokenizer(), residency.add(reader.text_encoder()), residency)
    vision = None
    if spec.clip_vision:
        processor, encoder = reader.vision()
        vision = (processor, residency.add(encoder))
    experts = []
    for index in range(spec.experts):
        expert = reader.expert(index)
        if options.fp8:
            quantize_linears(expert.blocks, device)
        if options.compile:
            expert.compile_blocks()
        experts.append(residency.add(expert, by_blocks=True, stays=live))
    return Parts(
        spec=spec,
        options=options,
        device=device,
        dtype=dtype,
        residency=residency,
        text=text,
        vision=vision,
        experts=experts,
        loras=reader.loras(),
        vae=Vae(residency.add(reader.vae(), stays=live), residency),
        scheduler=reader.scheduler(),
        dense=dense,
        kernels=checked_kernels(device, dtype, spec.dims.head_size),
        available=available,
    )


def _pick_offload(spec: ModelSpec, options: LoadOptions, dtype: torch.dtype, available: float) -> Offload:
    if options.offload in get_args(Offload):
        return cast(Offload, options.offload)
    if options.offload != "auto":
        raise RequestError(f"must be auto, none, model or block, not {options.offload!r}", "offload")
    work = Workload(spec.frames, spec.size[1], spec.size[0], dtype.itemsize, options.fp8)
    if (offload := choose_offload(spec, work, available)) != "none":
        log.info("Offloading by %s, to fit the %.0f GiB that are free.", offload, available / GIB)
    return offload
