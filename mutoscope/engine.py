"""Load a checkpoint once, then turn requests into events."""

import os
import weakref
from collections.abc import Generator
from pathlib import Path
from typing import Any, Self

import torch

from mutoscope.control import Control
from mutoscope.errors import ModelError, RenderError
from mutoscope.events import ClipDone, Done, Event
from mutoscope.extend.causal import CausalStream
from mutoscope.extend.chain import Chain
from mutoscope.extend.folder import ClipFolder
from mutoscope.extend.origin import Origin, follow_video
from mutoscope.extend.recorder import Recorder
from mutoscope.extend.saved import ClipStore
from mutoscope.extend.video_in import video_inputs
from mutoscope.media.files import stamp
from mutoscope.media.video import Video, collect
from mutoscope.models.lookup import default_model, find_model
from mutoscope.models.lora_folder import find_lora
from mutoscope.models.plan import plan_clips
from mutoscope.models.provenance import made_with
from mutoscope.models.resolve import resolve
from mutoscope.models.spec import ModelSpec
from mutoscope.options import parse_options
from mutoscope.pipeline.assembly import load_parts
from mutoscope.pipeline.lora.adapters import adapted
from mutoscope.pipeline.lora.formats import read_lora
from mutoscope.pipeline.parts import Parts, pick_device
from mutoscope.pipeline.preview import Previews
from mutoscope.pipeline.residency import out_of_memory
from mutoscope.request import ResolvedRequest, VideoRequest

Events = Generator[Event, None, None]
Resume = str | os.PathLike[str] | ClipStore | None


class Engine:
    """Renders one request at a time. Make one with `Engine.load`."""

    def __init__(self, parts: Parts, lora_dir: Path | None = None) -> None:
        self._parts = parts
        self._lora_dir = lora_dir
        self._running: weakref.ref[Events] | None = None

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | ModelSpec | None = None,
        *,
        device: str | torch.device | None = None,
        **options: Any,
    ) -> Self:
        """`model` is an alias, a hub id or a folder. The default is a GPU, or else the CPU.

        `options` are the command line's loading flags, such as `dtype`, `offload`, `fp8` and `lora_dir`.
        """
        target = pick_device(device)
        loading = parse_options(options)
        if model is None:
            model = default_model(target.type == "cuda")
        spec = model if isinstance(model, ModelSpec) else find_model(os.fspath(model), loading)
        try:
            return cls(load_parts(spec, loading, target), loading.lora_dir)
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
        raise ModelError(f"out of memory while loading {spec.name}. Try --offload block, --fp8 or a smaller model")

    @property
    def model(self) -> str:
        return self.spec.name

    @property
    def spec(self) -> ModelSpec:
        """The checkpoint's defaults and abilities."""
        return self._parts.spec

    def generate(
        self,
        request: VideoRequest,
        control: Control | None = None,
        *,
        after: Video | Origin | None = None,
        resume: Resume = None,
        preview_interval: float | None = None,
    ) -> Events:
        """Events as they come, then Done. Closing the generator, or starting another, cancels it.

        `after` is a video to carry on from; only new frames are given.
        `resume` is a folder in which finished clips are kept, and found again by a later call.
        `preview_interval` asks for a Preview at most once in so many seconds.
        """
        if isinstance(after, Video):
            request, after = follow_video(request, after)
        if isinstance(resume, str | os.PathLike):
            resume = ClipFolder(Path(resume))
        if isinstance(resume, ClipFolder):
            request = resume.with_seed(request)
        resolved = resolve(self.spec, request, continuing=after is not None)
        previews = Previews(self._parts.vae, preview_interval)

        earlier = self._running and self._running()
        if earlier:
            earlier.close()  # an abandoned render still has its LoRAs on the model
        events = self._surviving(self._render(resolved, control, after, resume, previews))
        self._running = weakref.ref(events)
        return events

    def render(self, request: VideoRequest, control: Control | None = None, *, resume: Resume = None) -> Video:
        """The whole video, in memory."""
        return collect(self.generate(request, control, resume=resume), request=request)

    def extend(
        self, video: Video, request: VideoRequest, control: Control | None = None, *, resume: Resume = None
    ) -> Video:
        """`video` and what follows it, in memory. The request's length, and the report, are of the new part."""
        return collect(self.generate(request, control, after=video, resume=resume), after=video)

    @torch.no_grad()
    def _render(
        self,
        request: ResolvedRequest,
        control: Control | None,
        origin: Origin | None,
        store: ClipStore | None,
        previews: Previews,
    ) -> Events:
        """A whole render: plan the clips, then condition, denoise and decode each."""
        parts = self._parts
        recorder = Recorder(parts, request, origin)
        files = [find_lora(lora.name, self._lora_dir, paths=True) for lora in request.lora]
        loras = [(lora, read_lora(file)) for lora, file in zip(request.lora, files, strict=True)]
        provenance = made_with(parts.spec, parts.options, request, files, origin is not None)
        parts.prepare(request, loras)

        with (
            video_inputs(parts.spec, request) as videos,
            adapted(parts.experts, loras, parts.device, parts.dtype) as lora_report,
        ):
            renderer: CausalStream | Chain
            if parts.spec.causal:
                renderer = CausalStream(parts, parts.spec.causal, request, previews, videos)
            else:
                renderer = Chain(parts, request, previews, origin, store, stamp(files), videos)
            for clip in plan_clips(parts.spec, request, continuing=origin is not None):
                if control and control.prompt:
                    clip = clip._replace(prompt=control.prompt)
                recorder.begin(clip)
                for item in renderer.render(clip):
                    event = recorder.record(item)
                    with recorder.paused():
                        yield event
                    if _should_stop(control):
                        break
                if control and recorder.frames == clip.start + clip.frames:
                    with recorder.paused():
                        yield ClipDone(clip.number, recorder.frames)
                if _should_stop(control):
                    break
        report = recorder.report(renderer.report(), parts.merged_loras + lora_report)
        report["made_with"] = provenance | {"steered": bool(control and control.prompt)}
        yield Done(report)

    def _surviving(self, events: Events) -> Events:
        """Out of memory fails this render alone."""
        try:
            yield from events
            return
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
        # Only out here has the traceback let go of the failed render's tensors.
        self._parts.residency.recover()
        advice = "Ask for a smaller size or fewer frames"
        if self._parts.residency.offload != "block":
            advice += ", or load the model with --offload block or --fp8"
        raise RenderError(f"out of memory. {advice}", "out_of_memory")


def _should_stop(control: Control | None) -> bool:
    if control is None:
        return False
    if control.cancelled:
        raise RenderError("it was cancelled", "cancelled")
    return control.stopped
