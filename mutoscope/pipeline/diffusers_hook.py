"""Mutoscope's attention inside a stock diffusers Wan pipeline."""

from typing import Any

import torch
from torch import Tensor

from mutoscope.attention.seam import Site, SparsePolicy, checked_kernels
from mutoscope.pipeline.transformer import rotate


class SparseAttentionHandle:
    """What `use_sparse_attention` returns."""

    def __init__(self, pipeline: Any, models: list[Any], density: float, tolerance: float | None) -> None:
        self._pipeline, self._density, self._tolerance = pipeline, density, tolerance
        self._policy: SparsePolicy | None = None
        self._schedule: Tensor | None = None
        self._site, self._pass = Site((1, 1, 1)), 0
        self._hooks = [model.register_forward_pre_hook(self._locate, with_kwargs=True) for model in models]
        self._replaced = [(block.attn1, block.attn1.processor) for model in models for block in model.blocks]
        for model in models:
            for layer, block in enumerate(model.blocks):
                block.attn1.set_processor(_Processor(self, layer, block.attn1.processor))

    def report(self) -> dict[str, Any] | None:
        """The measured density and attention error of the pipeline's last call."""
        return self._policy.fidelity.report() if self._policy else None

    def remove(self) -> None:
        """Give the pipeline its own attention back."""
        for hook in self._hooks:
            hook.remove()
        for attention, processor in self._replaced:
            attention.set_processor(processor)
        self._replaced = []

    def _locate(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A processor is never told the grid or the step, so note them as the model is entered."""
        latents, scheduler = args[0] if args else kwargs["hidden_states"], self._pipeline.scheduler
        step = scheduler.step_index or 0
        if scheduler.timesteps is not self._schedule:  # each call of the pipeline makes a new one
            self._schedule, self._pass, self._site = scheduler.timesteps, 0, self._site._replace(step=-1)
            kernels = checked_kernels(latents.device, latents.dtype, model.config.attention_head_dim)
            steps, layers = len(scheduler.timesteps), len(model.blocks)
            policy = SparsePolicy(steps, layers, self._density, self._tolerance, kernels=kernels)
            self._policy = None if kernels is None else policy
        self._pass = self._pass + 1 if step == self._site.step else 0
        t, h, w = (size // patch for size, patch in zip(latents.shape[2:], model.config.patch_size, strict=True))
        self._site = Site((t, h, w), 0, step, (id(model), self._pass))


class _Processor:
    def __init__(self, handle: SparseAttentionHandle, layer: int, fallback: Any) -> None:
        self.handle, self._layer, self._fallback = handle, layer, fallback

    def __call__(self, attn: Any, x: Tensor, text: None, mask: None, rotary: tuple[Tensor, Tensor], **_: Any) -> Tensor:
        if self.handle._policy is None:
            return self._fallback(attn, x, text, mask, rotary)
        q, k, v = attn.to_qkv(x).chunk(3, -1) if attn.fused_projections else (attn.to_q(x), attn.to_k(x), attn.to_v(x))
        q, k, v = (part.unflatten(2, (attn.heads, -1)) for part in (attn.norm_q(q), attn.norm_k(k), v))
        rope = torch.cat(rotary, 2)[..., ::2]
        out = self.handle._policy(rotate(q, rope), rotate(k, rope), v, self.handle._site._replace(layer=self._layer))
        return attn.to_out[0](out.flatten(2))


def use_sparse_attention(
    pipeline: Any, density: float = 0.125, attention_tolerance: float | None = None
) -> SparseAttentionHandle:
    """Give a diffusers Wan pipeline sparse self-attention, with the warm-up and measurement that the engine uses."""
    models = [model for name in ("transformer", "transformer_2") if (model := getattr(pipeline, name, None))]
    if not models or not all(type(model).__name__ == "WanTransformer3DModel" for model in models):
        raise TypeError(f"{type(pipeline).__name__} is not a diffusers pipeline with a WanTransformer3DModel")
    if not 0 < density <= 1:
        raise ValueError(f"density must be above 0 and at most 1, not {density}")
    if isinstance(earlier := models[0].blocks[0].attn1.processor, _Processor):
        earlier.handle.remove()
    return SparseAttentionHandle(pipeline, models, density, attention_tolerance)
