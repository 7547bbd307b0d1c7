"""Skip the blocks while what they add is changing slowly, after MagCache (Ma et al., 2025).

MagCache looks the rate of change up in a table calibrated for each model. Here it is measured during the
render, between the last two computed steps, so any checkpoint, LoRA and step count works.
"""

from torch import Tensor

from mutoscope.pipeline.transformer import Residual

THRESHOLD = 0.1  # the relative change that may be ignored
MAX_SKIPS = 3
WARM_UP = 0.1  # of the steps


class StepCache:
    """For one expert in one clip. Guidance branches keep their own residuals, but skip together."""

    def __init__(self, steps: int, branches: int) -> None:
        self.residuals = [Residual() for _ in range(branches)]
        self._steps = steps
        self._step, self._rate = 0, float("inf")
        self._value: Tensor | None = None

    def decide(self, step: int) -> bool:
        age = step - self._step
        reuse = WARM_UP * self._steps <= step < self._steps - 1 and age <= MAX_SKIPS and age * self._rate < THRESHOLD
        for residual in self.residuals:
            residual.reuse = reuse
        return reuse

    def observe(self, step: int) -> None:
        newest = self.residuals[0]
        if not newest.reuse and newest.value is not None:
            if self._value is not None:
                change = (newest.value - self._value).float().norm() / newest.value.float().norm()
                self._rate = float(change) / (step - self._step)
            self._step, self._value = step, newest.value
