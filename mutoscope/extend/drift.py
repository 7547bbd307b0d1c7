"""Hold a chain's colour and contrast. Frames are [frames, height, width, 3] in 0..1."""

import torch
from torch import Tensor

from mutoscope.pipeline.canvas import Canvas

_FLAT = 0.01  # a spread below this says nothing about gain
# Beyond these, in one clip, the scene has changed; it has not drifted.
_MAX_GAIN, _MAX_SHIFT = 1.25, 0.12


def tones(frames: Tensor, canvas: Canvas) -> Tensor:
    """[frames, 2, 3]: each channel's mean and spread, in what is delivered of each frame."""
    spread, mean = torch.std_mean(canvas.crop(frames), (1, 2), correction=0)
    return torch.stack([mean, spread], 1).cpu()


def closing_tone(seen: Tensor) -> Tensor:
    """Of a clip's last quarter: one frame is too noisy to steer by."""
    return seen[-max(1, len(seen) // 4) :].mean(0)


def _match(tone: Tensor, wanted: Tensor) -> Tensor:
    """[2, 3]: the gain and offset that turn one tone into another."""
    gain = ((wanted[1] + _FLAT) / (tone[1] + _FLAT)).clamp(1 / _MAX_GAIN, _MAX_GAIN)
    return torch.stack([gain, tone[0] * (1 - gain) + (wanted[0] - tone[0]).clamp(-_MAX_SHIFT, _MAX_SHIFT)])


def corrections(seen: Tensor, given: Tensor, anchor: Tensor | None, strength: float) -> Tensor:
    """[frames - 1, 2, 3]: gain and offset for a clip's new frames, from the tones of all its frames.

    The clip's frame 0 is the given frame after a round trip through the VAE, so it shows the VAE's bias.
    The ramp starts by joining the seam. It ends on the anchor, or without one, on cancelling that bias alone.
    """
    start = _match(seen[1], given)
    end = _match(seen[0], given) if anchor is None else _match(closing_tone(seen[1:]), anchor)
    # It arrives where the closing tone is measured, or the gap to the anchor would never close.
    ramp = (torch.arange(len(seen) - 1) / max(0.75 * (len(seen) - 1), 8)).clamp(max=1)[:, None, None]
    return torch.lerp(torch.tensor([[1.0], [0.0]]).expand(2, 3), torch.lerp(start, end, ramp), strength)


def corrected(frame: Tensor, correction: Tensor) -> Tensor:
    return torch.addcmul(correction[1], frame, correction[0]).clamp_(0, 1)
