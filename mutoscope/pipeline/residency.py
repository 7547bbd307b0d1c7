"""Which weights are on the device."""

import gc
from typing import Any

import torch
from accelerate import cpu_offload_with_hook
from diffusers.hooks import apply_group_offloading

from mutoscope.models.memory import Offload


class Residency:
    def __init__(self, device: torch.device, offload: Offload) -> None:
        self.device, self.offload = device, offload
        self._hooks: dict[Any, Any] = {}
        self._current: Any = None

    def add(self, model: Any, by_blocks: bool = False, stays: bool = False) -> Any:
        if self.offload == "none" or (stays and not (self.offload == "block" and by_blocks)):
            return model.to(self.device)
        if self.offload == "block" and by_blocks:
            apply_group_offloading(model, self.device, offload_type="block_level", num_blocks_per_group=1)
        else:
            self._hooks[model] = cpu_offload_with_hook(model, self.device)[1]
        return model

    def use(self, model: Any) -> Any:
        """Make room for a model and bring it in. accelerate's own chain assumes an order that we do not keep."""
        if model is not self._current:
            if self._current in self._hooks:
                self._hooks[self._current].offload()
            self._current = model
        if model in self._hooks:
            self._hooks[model].hook.pre_forward(model)
        return model

    def recover(self) -> None:
        """After running out of memory, which may have left a model half moved."""
        if self._current in self._hooks:
            self._hooks[self._current].offload()
        self._current = None
        gc.collect()
        torch.cuda.empty_cache()


def out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)
