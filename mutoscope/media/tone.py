"""A change of colour: a gain and an offset for each channel. Values are in levels of 255."""

from typing import Any, NamedTuple

import numpy as np


class Tone(NamedTuple):
    gain: Any = np.ones(3)
    offset: Any = np.zeros(3)

    def apply(self, colours: Any) -> Any:
        return colours * self.gain + self.offset

    def then(self, other: "Tone") -> "Tone":
        return Tone(self.gain * other.gain, other.apply(self.offset))

    def inverse(self) -> "Tone":
        return Tone(1 / self.gain, -self.offset / self.gain)

    def towards(self, other: "Tone", share: float) -> "Tone":
        gain = self.gain + share * (other.gain - self.gain)
        offset = self.offset + share * (other.offset - self.offset)
        return Tone(gain, offset)
