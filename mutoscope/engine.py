"""Load a checkpoint once, then turn requests into events."""

import os
import time
import weakref
from collections import defaultdict
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch

from mutoscope.errors import ModelError, RenderError
from mutoscope.events import Done, Event, Frames, Progress
from mutoscope.extend.causal import Live
from mutoscope.extend.chain import Chain
from mutoscope.extend.run import Enough, Run
from mutoscope.media.files import stamp
from mutoscope.media.video import Video, collect
from mutoscope.models.lookup import default_model, find_model
from mutoscope.models.lora_folder import find_lora
from mutoscope.models.resolve import resolve
from mutoscope.options import parse_options
from mutoscope.pipeline.assembly import load_parts
from mutoscope.pipeline.lora.adapters import adapted
from mutoscope.pipeline.lora.formats import read_lora
from mutoscope.pipeline.parts import Parts, pick_device
from mutoscope.pipeline.residency import out_of_memory
from mutoscope.request import ResolvedRequest, VideoRequest

_PLAIN = Run()


class Engine:
    """Renders one request at a time. Make one with `Engine.load`."""

    def __init__(self, parts: Parts, lora_dir: Path | None = None) -> None:
        self._parts, self._lora_dir = parts, lora_dir
        self._running: weakref.ref[Generator[Event, None, None]] | None = None

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device | None = None,
        **options: Any,
    ) -> Self:
        """`model` is an alias, a hub id or a folder. The defaults are a GPU in bf16, or else the CPU in fp32."""
        target = pick_device(device)
        loading = parse_options(options)
        spec = find_model(default_model(target.type == "cuda") if model is None else os.fspath(model))
        try:
            return cls(load_parts(spec, loading, target), loading.lora_dir)
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
        raise ModelError(f"out of memory while loading {spec.name}. Try --offload block, --fp8 or a smaller model")

    @property
    def model(self) -> str:
        return self._parts.spec.name

    def generate(self, request: VideoRequest) -> Generator[Event, None, None]:
        """Progress and Frames as they come, then Done. Closing the generator, or starting another, cancels it."""
        return self._start(resolve(self._parts.spec, request))

    def render(self, request: VideoRequest) -> Video:
        """The whole video, in memory."""
        resolved = resolve(self._parts.spec, request)
        return collect(self._start(resolved), resolved)

    def _start(self, request: ResolvedRequest, run: Run = _PLAIN) -> Generator[Event, None, None]:
        # An abandoned render still has its LoRAs on the model.
        if self._running and (earlier := self._running()):
            earlier.close()
        events = self._surviving(self._events(request, run))
        self._running = weakref.ref(events)
        return events

    def _surviving(self, events: Generator[Event, None, None]) -> Generator[Event, None, None]:
        """Out of memory fails this render alone."""
        try:
            yield from events
            return
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
        self._parts.residency.recover()
        advice = "" if self._parts.residency.offload == "block" else ", or load the model with --offload block or --fp8"
        raise RenderError(f"out of memory. Ask for a smaller size or fewer frames{advice}", "out_of_memory")

    @torch.no_grad()
    def _events(self, request: ResolvedRequest, run: Run) -> Generator[Event, None, None]:
        parts, causal = self._parts, self._parts.spec.causal
        timings: dict[str, float] = defaultdict(float)
        stage, count, resumed = "encoding", 0, time.perf_counter()
        files = [find_lora(lora.name, self._lora_dir, paths=True) for lora in request.lora]
        loras = parts.loras + list(zip(request.lora, map(read_lora, files), strict=True))
        source = Live(parts, causal, request, run) if causal else Chain(parts, request, run, stamp(files))
        with adapted(parts.experts, loras, parts.device, parts.dtype) as lora_report, suppress(Enough):
            for item in source.render():
                timings[stage] += time.perf_counter() - resumed  # the consumer's time is not ours
                if isinstance(item, Progress):
                    stage = item.stage
                    yield item
                else:
                    count += len(item)
                    yield Frames(item, count - len(item))
                resumed = time.perf_counter()
        yield Done(
            {
                "settings": request._settings(),
                "frames": count,
                **parts.report(),
                "timings": {**timings, "total": sum(timings.values())},
                "lora": lora_report,
                **source.report(),
            }
        )
