"""A video as one or more clips, each starting from the last one's final frame."""

import hashlib
import json
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mutoscope.events import Pixels, Progress
from mutoscope.extend import drift
from mutoscope.extend.meter import Meter
from mutoscope.extend.run import Run
from mutoscope.extend.saved import SavedClip, pack, unpack
from mutoscope.pipeline.clip import Clip, Renderer
from mutoscope.pipeline.conditioning import Still
from mutoscope.pipeline.parts import Parts
from mutoscope.pipeline.vae import to_pixels
from mutoscope.request import ResolvedRequest


def clip_seed(seed: int, index: int) -> int:
    """Not seed + index, which would give neighbouring seeds the same noise one clip apart."""
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:7]) if index else seed


class Chain:
    def __init__(self, parts: Parts, request: ResolvedRequest, run: Run, loras: str = "") -> None:
        """`loras` identifies the LoRA files' contents, which the request only names."""
        self._request, self._run, self._loras = request, run, loras
        self._renderer = Renderer(parts, request, run.on_sketch)
        self._canvas, self._meter, self._resumed = self._renderer.canvas, Meter(), 0
        # What one clip hands to the next.
        self._still: Still | None = None
        self._anchor: Tensor | None = None
        self._prompt: str | None = None

    def render(self) -> Iterator[Progress | Pixels]:
        request, continuing = self._request, self._run.origin is not None
        self._begin()
        starts = self._renderer.parts.spec.clip_starts(request.num_frames, continuing)
        for index, (start, end) in enumerate(zip(starts, [*starts[1:], request.num_frames], strict=True)):
            prompt = self._run.steer() or [request.prompt, *request.prompts][min(index, len(request.prompts))]
            if prompt != self._prompt:
                self._prompt, self._anchor = prompt, None
            shared = continuing or index > 0
            last = self._renderer.still("last_image") if end == request.num_frames else None
            clip = Clip(prompt, clip_seed(request.seed, index), end - start + shared, self._still, last)
            self._meter.begin(prompt)
            for item in self._saved(clip, index, shared) if len(starts) > 1 else self._fresh(clip, shared):
                if isinstance(item, Progress):
                    yield Progress(item.stage, (start + item.fraction * (end - start)) / request.num_frames)
                else:
                    self._meter.add(item)
                    yield item

    def report(self) -> dict[str, Any]:
        measured = self._meter.report()
        ending = {"prompt": self._prompt, "anchor": None if self._anchor is None else self._anchor.tolist()}
        return {**self._renderer.report(), "drift": measured and measured | ending, "resumed_clips": self._resumed}

    def _begin(self) -> None:
        if (origin := self._run.origin) is None:
            self._still = self._renderer.still("input_reference")
            return
        # Stretched, not cropped: the new frames are stretched back.
        image = Image.fromarray(origin.frame).resize(
            (self._request.width, self._request.height), Image.Resampling.LANCZOS
        )
        self._still, self._prompt = Still.fitted(image, self._canvas), origin.prompt
        self._anchor = None if origin.anchor is None else torch.tensor(origin.anchor)
        self._meter.follow(np.asarray(image))

    def _saved(self, clip: Clip, index: int, shared: bool) -> Iterator[Progress | Pixels]:
        """From the store if it is there, and otherwise into it."""
        if (store := self._run.store) is None:
            yield from self._fresh(clip, shared)
            return
        key = self._key(clip)
        if saved := unpack(store.load(index), key):
            self._still, self._anchor = Still(torch.from_numpy(saved.last)), torch.from_numpy(saved.anchor)
            self._resumed += 1
            yield saved.frames
            yield Progress("decoding", 1.0)
            return
        chunks = []
        for item in self._fresh(clip, shared):
            if not isinstance(item, Progress):
                chunks.append(item)
            yield item
        assert self._still is not None and self._anchor is not None
        store.save(
            index, pack(SavedClip(np.concatenate(chunks), self._still.pixels.numpy(), self._anchor.numpy()), key)
        )

    def _key(self, clip: Clip) -> str:
        """Leaves out the video's length and later prompts, so that clips survive a change to those."""
        later = {"prompt", "prompts", "seconds", "num_frames", "priority", "input_reference", "last_image"}
        later |= {name for name in ("step_cache_threshold", "attention_int8") if getattr(self._request, name) is None}
        parts, anchor = self._renderer.parts, None if self._anchor is None else self._anchor.tolist()
        facts = [
            self._request.model_dump(exclude=later),
            clip[:3],
            anchor,
            self._loras,
            *parts.fingerprint(),
        ]
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
        for still in (clip.first, clip.last):
            digest.update(still.pixels.numpy().tobytes() if still else b"-")
        return digest.hexdigest()

    def _fresh(self, clip: Clip, shared: bool) -> Iterator[Progress | Pixels]:
        items, seen = self._renderer.render(clip), []
        for item in self._joined(items, clip) if shared else items:
            if isinstance(item, Progress):
                yield item
            else:
                seen.append(drift.tones(item, self._canvas))
                self._still = Still(item[-1].cpu().clone())  # as floats, before any rounding
                yield to_pixels(self._canvas.crop(item))
        if self._anchor is None:
            self._anchor = drift.closing_tone(torch.cat(seen))

    def _joined(self, items: Iterator[Progress | Tensor], clip: Clip) -> Generator[Progress | Tensor, None, None]:
        """The clip without its first frame, which the video already has. Correcting it means waiting for its end."""
        chunks, seen = [], []
        for item in items:
            if isinstance(item, Progress):
                yield item
            else:
                chunks.append(item.cpu())
                seen.append(drift.tones(item, self._canvas))
        assert clip.first is not None
        given = drift.tones(clip.first.pixels[None], self._canvas)[0]
        changes = drift.corrections(torch.cat(seen), given, self._anchor, self._request.drift_correction)
        frames = [frame for chunk in chunks for frame in chunk][1:]
        for start in range(0, len(frames), 4):
            yield torch.stack(list(map(drift.corrected, frames[start : start + 4], changes[start : start + 4])))
