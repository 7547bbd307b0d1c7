"""A video as one or more clips, each starting from the last one's final frame."""

import hashlib
import json
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mutoscope.events import Pixels, Preview, Progress
from mutoscope.extend import drift
from mutoscope.extend.origin import Origin
from mutoscope.extend.saved import ClipStore, SavedClip, pack, unpack
from mutoscope.media.images import read_image
from mutoscope.media.stills import stretch
from mutoscope.models.plan import ClipPlan
from mutoscope.pipeline.canvas import Canvas, Still
from mutoscope.pipeline.clip import ClipRenderer
from mutoscope.pipeline.conditioning import Clip
from mutoscope.pipeline.parts import Parts
from mutoscope.pipeline.preview import Previews
from mutoscope.pipeline.vae import to_pixels
from mutoscope.report import Report
from mutoscope.request import ResolvedRequest


class Chain:
    def __init__(
        self,
        parts: Parts,
        request: ResolvedRequest,
        previews: Previews,
        origin: Origin | None,
        store: ClipStore | None,
        loras: str,
    ) -> None:
        """`loras` identifies the LoRA files' contents, which the request only names."""
        self._parts = parts
        self._request = request
        self._store = store
        self._loras = loras
        self._renderer = ClipRenderer(parts, request, previews)
        self._canvas = Canvas.around(parts.spec, request.height, request.width)
        self._resumed = 0
        # What one clip hands to the next.
        self._context: list[Still] = []
        self._anchor: Tensor | None = None
        self._prompt: str | None = None
        if origin:
            # Stretched, not cropped: the new frames are stretched back.
            image = Image.fromarray(stretch(origin.frames[-1], request.width, request.height))
            self._context = [Still.fitted(image, self._canvas)]
            self._prompt = origin.prompt
            self._anchor = None if origin.anchor is None else torch.tensor(origin.anchor)

    def render(self, plan: ClipPlan) -> Iterator[Progress | Preview | Pixels]:
        if plan.prompt != self._prompt:
            self._prompt = plan.prompt
            self._anchor = None
        clip = self._clip(plan)
        store = self._store if plan.frames < self._request.num_frames else None
        name = str(plan.number + 1)
        key = self._key(clip)
        saved = store and unpack(store.load(name), key)
        if saved:
            self._context = [Still(torch.from_numpy(saved.last))]
            self._anchor = torch.from_numpy(saved.anchor)
            self._resumed += 1
            yield saved.frames
            yield Progress("decoding", 1.0)
            return

        delivered = []
        held = []
        for item in self._renderer.render(clip):
            if not isinstance(item, Tensor):
                yield item
                continue
            held.append(item.cpu())
            if not plan.context:
                delivered.append(to_pixels(self._canvas.crop(item)))
                yield delivered[-1]
        frames = torch.cat(held)
        if plan.context:
            given = drift.tones(clip.context[0].pixels[None], self._canvas)[0]
            seen = drift.tones(frames, self._canvas)
            changes = drift.corrections(seen, given, self._anchor, self._request.drift_correction)
            frames = torch.stack(list(map(drift.corrected, frames[1:], changes)))
            for chunk in frames.split(4):
                delivered.append(to_pixels(self._canvas.crop(chunk)))
                yield delivered[-1]
        self._context = [Still(frames[-1].clone())]  # as floats, before any rounding
        if self._anchor is None:
            self._anchor = drift.closing_tone(drift.tones(frames, self._canvas))
        if store:
            last = self._context[0].pixels.numpy()
            store.save(name, pack(SavedClip(np.concatenate(delivered), last, self._anchor.numpy()), key))

    def report(self) -> Report:
        return {**self._renderer.report(), "resumed_clips": self._resumed}

    def _clip(self, plan: ClipPlan) -> Clip:
        context = self._context
        if plan.first_image is not None:
            context = [Still.fitted(read_image(plan.first_image, "input_reference"), self._canvas)]
        last = None
        if plan.last_image is not None:
            last = Still.fitted(read_image(plan.last_image, "last_image"), self._canvas)
        return Clip(plan.prompt, plan.seed, plan.context + plan.frames, context, last)

    def _key(self, clip: Clip) -> str:
        """Leaves out the video's length and later prompts, so that clips survive a change to those."""
        later = {"prompt", "prompts", "seconds", "num_frames", "priority", "input_reference", "last_image"}
        later |= {name for name in ("step_cache_threshold", "attention_int8") if getattr(self._request, name) is None}
        anchor = None if self._anchor is None else self._anchor.tolist()
        facts = [self._request.model_dump(exclude=later), clip[:3], anchor, self._loras, *self._parts.fingerprint()]
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
        for still in (*(clip.context or [None]), clip.last):
            digest.update(still.pixels.numpy().tobytes() if still else b"-")
        return digest.hexdigest()
