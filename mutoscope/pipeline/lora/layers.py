"""A layer with LoRAs beside it. Its own weight is never changed, so it may be quantised or offloaded."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mutoscope.pipeline.lora.deltas import Delta


class Adapted(nn.Module):
    """A linear layer or the patch convolution, plus all its deltas. Each comes with its scale."""

    # All the deltas' parts of each kind, joined into one.
    down: Tensor | None
    up: Tensor | None
    extra_bias: Tensor | None
    # DoRA also changes the base's own product, by these shares of each output or input.
    row_change: Tensor | None
    column_change: Tensor | None

    def __init__(
        self, base: Any, deltas: Sequence[tuple[Delta, float]], device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.base = base
        self.others = nn.ModuleList()
        layer = innermost(base)
        if layer.weight.dtype == torch.float32:  # Wan keeps a few layers wide
            dtype = torch.float32
        self._dtype = dtype
        parts = _Parts(layer, device)
        for delta, scale in deltas:
            rows, columns = parts.add(delta, scale)
            if delta.kronecker or delta.hadamard or delta.weight is not None:
                self.others.append(_OtherKinds(delta, rows, columns).to(device, dtype))
        for name, tensor in parts.joined().items():
            self.register_buffer(name, None if tensor is None else tensor.to(device, dtype))

    def forward(self, x: Tensor) -> Tensor:
        out = self.base(x)
        layer = innermost(self.base)
        if isinstance(layer, nn.Conv3d):
            return self._add(out.movedim(1, -1), _patches(x, layer.kernel_size)).movedim(-1, 1)
        return self._add(out, x)

    def _add(self, out: Tensor, x: Tensor) -> Tensor:
        """In place: on a 14B, each pass over the output moves gigabytes."""
        rows = out.reshape(-1, out.shape[-1])
        x = x.reshape(-1, x.shape[-1]).to(self._dtype)
        if self.row_change is not None:
            rows.add_(rows * self.row_change)
        if self.column_change is not None:
            bias = self.base(torch.zeros_like(x[:1]))
            rows.add_(self.base(x * self.column_change) - bias)
        if self.down is not None and self.up is not None:
            rows.addmm_(F.linear(x, self.down), self.up.T)
        for other in self.others:
            rows.add_(other(x))
        if self.extra_bias is not None:
            rows.add_(self.extra_bias)
        return rows.view(out.shape)


class _Parts:
    """Gathers an `Adapted`'s tensors, in fp32 on the device."""

    def __init__(self, layer: Any, device: torch.device) -> None:
        self._layer = layer
        self._device = device
        self._downs: list[Tensor] = []
        self._ups: list[Tensor] = []
        self._biases: list[Tensor] = []
        self._row_changes: list[Tensor] = []
        self._column_changes: list[Tensor] = []

    def add(self, delta: Delta, scale: float) -> tuple[Tensor, Tensor | None]:
        """Gives what the delta's rows, and its columns, are multiplied by."""
        rows = torch.full((1,), scale, device=self._device)
        columns = None
        if delta.magnitude is not None:
            gains = delta.dora_gains(delta.added_to(matrix_of(self._layer, self._device)))
            if gains.shape[1] == 1:
                self._add_row_change(scale * (gains.flatten() - 1))
                rows = rows * gains.flatten()
            else:
                self._column_changes.append(scale * (gains.flatten() - 1))
                columns = gains.flatten()
        if delta.up is not None and delta.down is not None:
            down = self._wide(delta.down)
            self._downs.append(down if columns is None else down * columns)
            self._ups.append(self._wide(delta.up) * (delta.gain * rows[:, None]))
        if delta.bias is not None:
            self._biases.append(scale * self._wide(delta.bias))
        return rows, columns

    def _add_row_change(self, change: Tensor) -> None:
        self._row_changes.append(change)
        if self._layer.bias is not None:  # which is scaled along with the product, and should not be
            self._biases.append(-change * self._wide(self._layer.bias))

    def joined(self) -> dict[str, Tensor | None]:
        return {
            "down": torch.cat(self._downs) if self._downs else None,
            "up": torch.hstack(self._ups) if self._ups else None,
            "extra_bias": _total(self._biases),
            "row_change": _total(self._row_changes),
            "column_change": _total(self._column_changes),
        }

    def _wide(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self._device).float()


class _OtherKinds(nn.Module):
    """A delta's LoKr, LoHa or whole difference. Factors stay apart: multiplied out, they are as big as the model."""

    def __init__(self, delta: Delta, rows: Tensor, columns: Tensor | None) -> None:
        super().__init__()
        self._gain = delta.gain
        tensors = {"rows": rows, "columns": columns, "whole": delta.weight}
        tensors["outer"], tensors["inner"] = delta.kronecker or (None, None)
        first, second = delta.hadamard or ((None, None), (None, None))
        tensors["up_1"], tensors["down_1"] = first
        tensors["up_2"], tensors["down_2"] = second
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self: Any, x: Tensor) -> Tensor:
        if self.columns is not None:
            x = x * self.columns
        products = []
        if self.outer is not None:
            # kron(A, B) x is A X Bᵀ, where X is x folded into a matrix.
            folded = x.unflatten(1, (self.outer.shape[1], -1))
            products.append((self._gain * self.outer @ F.linear(folded, self.inner)).flatten(1))
        if self.up_1 is not None:
            products.append(F.linear(x, self._gain * (self.up_1 @ self.down_1) * (self.up_2 @ self.down_2)))
        if self.whole is not None:
            products.append(F.linear(x, self.whole))
        return sum(products[1:], products[0]).mul_(self.rows)


class Target(NamedTuple):
    """Something that a LoRA can change: a layer, a norm, or a bare table such as a block's modulation."""

    shape: Sequence[int]
    is_matrix: bool
    takes_bias: bool


def find_targets(model: nn.Module) -> dict[str, Target]:
    """By path."""
    return dict(_targets(model, ""))


def _targets(module: Any, prefix: str) -> Iterator[tuple[str, Target]]:
    layer = innermost(module)
    path = prefix.removesuffix(".")
    if isinstance(layer, nn.Linear):  # a quantised one's weight may be packed
        yield path, Target((layer.out_features, layer.in_features), is_matrix=True, takes_bias=True)
    elif isinstance(layer, nn.Conv3d):
        yield path, Target(layer.weight.shape, is_matrix=True, takes_bias=True)
    elif getattr(layer, "weight", None) is not None:
        yield path, Target(layer.weight.shape, is_matrix=False, takes_bias=getattr(layer, "bias", None) is not None)
    else:
        for name, table in module.named_parameters(recurse=False):
            yield prefix + name, Target(table.shape, is_matrix=False, takes_bias=False)
        for name, child in module.named_children():
            yield from _targets(child, f"{prefix}{name}.")


def small_changes(model: nn.Module, path: str, delta: Delta) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """For a norm or a table: each parameter's owner, its name there, and what the delta adds to it."""
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    target = getattr(parent, name)
    if isinstance(target, nn.Module):
        changes = [(target, "weight", delta.weight), (target, "bias", delta.bias)]
    else:
        changes = [(parent, name, delta.weight)]
    for owner, attribute, change in changes:
        if change is not None:
            yield owner, attribute, change


def innermost(module: Any) -> Any:
    while isinstance(module, Adapted):
        module = module.base
    return module


def matrix_of(layer: Any, device: torch.device) -> Tensor:
    """A layer's weight as an fp32 matrix, however it is stored."""
    weight = layer.dequantize() if hasattr(layer, "dequantize") else layer.weight.detach()
    return weight.to(device).float().flatten(1)


def _patches(video: Tensor, size: Sequence[int]) -> Tensor:
    """[batch, channels, t, h, w] as [batch, t, h, w, values of a patch], to which the convolution is a matrix."""
    for axis, side in enumerate(size, 2):
        video = video.unfold(axis, side, side)
    return video.movedim(1, 4).flatten(4)


def _total(tensors: list[Tensor]) -> Tensor | None:
    return torch.stack(tensors).sum(0) if tensors else None
