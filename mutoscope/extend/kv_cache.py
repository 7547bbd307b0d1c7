"""Block-causal attention over a rolling cache of keys and values."""

from torch import Tensor

from mutoscope.attention.seam import Attention, Site
from mutoscope.models.spec import Causal
from mutoscope.pipeline.transformer import rope_table, rotate


class KvCache:
    """The sink, then a ring of recent frames. Attention ignores the order of its keys, so nothing is ever moved.

    Keys stay rotated to their absolute positions. RoPE sees only differences, so numbering the window from 0
    comes to the same as carrying the sink forward, and only the sink needs rotating again.
    """

    def __init__(self, causal: Causal, dense: Attention) -> None:
        self.start = 0  # the latent frame at which the next call's tokens begin
        self._causal, self._dense = causal, dense
        self._layers: dict[int, Tensor] = {}  # [keys and values, window, tokens a frame, heads, dim]
        self._sinks: dict[int, Tensor] = {}  # the sink's keys, where they were made
        self._carried: dict[int, int] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, site: Site) -> Tensor:
        """Store these frames' keys and values, over any earlier ones of theirs, and attend to the whole window."""
        _, window, sink, absolute = self._causal
        k, v, end = (
            k[0].unflatten(0, (site.grid[0], -1)),
            v[0].unflatten(0, (site.grid[0], -1)),
            self.start + site.grid[0],
        )
        if site.layer not in self._layers:
            self._layers[site.layer] = k.new_empty(2, window, *k.shape[1:])
        keys, values = self._layers[site.layer]
        for index, frame in enumerate(range(self.start, end)):
            slot = frame if frame < sink else sink + (frame - sink) % (window - sink)
            keys[slot], values[slot] = k[index], v[index]
        if sink and not absolute and end - window > self._carried.get(site.layer, 0):
            self._carry(site.layer, keys[:sink], end - window)
        return self._dense(q, keys[:end].flatten(0, 1)[None], values[:end].flatten(0, 1)[None], site)

    def _carry(self, layer: int, keys: Tensor, frames: int) -> None:
        if layer not in self._sinks:  # always from the original, or rounding would pile up
            self._sinks[layer] = keys.clone()
        turn = rope_table((1, 1, 1), keys.shape[-1], keys.device, frames)
        keys.copy_(rotate(self._sinks[layer], turn))
        self._carried[layer] = frames
