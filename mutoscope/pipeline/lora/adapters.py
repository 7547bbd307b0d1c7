"""LoRAs for one request. They run beside the weights and never change them, so taking them off is exact."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mutoscope.errors import RequestError
from mutoscope.pipeline.lora.formats import Delta, LoraFile, match
from mutoscope.request import Lora

log = logging.getLogger(__name__)
_EXPERTS = {"both": (0, 1), "high": (0,), "low": (1,)}


class Adapted(nn.Module):
    """A linear layer, the patch convolution or a norm, plus all its deltas joined into one."""

    def __init__(self, base: Any, deltas: list[tuple[Delta, float]], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.base = base
        dtype = torch.float32 if base.weight.dtype == torch.float32 else dtype  # the base's may be fp8

        def joined(tensors: list[Tensor], join: Any) -> Tensor | None:
            return join(tensors).to(device, dtype) if tensors else None

        self.down = joined([d.down.float() for d, _ in deltas if d.down is not None], torch.cat)
        self.up = joined([s * d.gain * d.up.float() for d, s in deltas if d.up is not None], torch.hstack)
        self.extra_weight = joined([s * d.weight.float() for d, s in deltas if d.weight is not None], sum)
        self.extra_bias = joined([s * d.bias for d, s in deltas if d.bias is not None], sum)

    def forward(self, x: Tensor) -> Tensor:
        out = self.base(x)
        if isinstance(self.base, nn.Conv3d):
            return self._add(out.movedim(1, -1), x).movedim(-1, 1)
        return self._add(out, x)

    def _add(self, out: Tensor, x: Tensor) -> Tensor:
        if self.down is not None and self.up is not None:
            out = out + F.linear(self._product(x, self.down), self.up)
        if self.extra_weight is not None:
            out = out + self._product(x, self.extra_weight).type_as(out)
        return out if self.extra_bias is None else out + self.extra_bias.type_as(out)

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        """What the base would give with this weight and no bias. Each kind is linear in its weight."""
        if isinstance(self.base, nn.Conv3d):
            return F.conv3d(x, weight, stride=self.base.stride).movedim(1, -1)
        if isinstance(self.base, nn.Linear):
            return F.linear(x, weight)
        norm = F.rms_norm if isinstance(self.base, nn.RMSNorm) else F.layer_norm
        return norm(x, weight.shape, eps=self.base.eps) * weight


@contextmanager
def adapted(
    experts: Sequence[Any], loras: Sequence[tuple[Lora, LoraFile]], device: torch.device, dtype: torch.dtype
) -> Iterator[list[dict[str, Any]]]:
    """Gives what to report of each LoRA."""
    wanted: dict[tuple[Any, str], list[tuple[Delta, float]]] = defaultdict(list)
    report = []
    for lora, file in loras:
        used, modules = set[str](), 0
        for index in _EXPERTS[lora.target][: len(experts)]:
            deltas, keys = match(file, experts[index], index, lora.name)
            used, modules = used | keys, modules + len(deltas)
            for path, delta in deltas.items():
                wanted[experts[index], path].append((delta, lora.scale))
        unmatched = sorted(file.tensors.keys() - used)
        if not used:
            raise RequestError(f"no key of {lora.name} matches this model; the first are {unmatched[:2]}", "lora")
        if unmatched:
            log.warning(
                "%d keys of LoRA %s match nothing and are unused, such as %s", len(unmatched), lora.name, unmatched[0]
            )
        report.append({**lora.model_dump(), "modules": modules, "unmatched_keys": unmatched})
    with ExitStack() as undo:
        for (model, path), these in wanted.items():
            base = model.get_submodule(path)
            model.set_submodule(path, Adapted(base, these, device, dtype))
            undo.callback(model.set_submodule, path, base)
        yield report
