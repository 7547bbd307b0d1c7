"""The models that a deployment serves."""

from mutoscope.models.resolve import is_named, pick_served
from mutoscope.models.spec import ModelSpec
from mutoscope.models.table import MODELS
from mutoscope.scheduler.workers import Workers


class Catalogue:
    def __init__(self, workers: Workers, default: ModelSpec | None) -> None:
        self._workers = workers
        self._default = default

    def models(self) -> list[ModelSpec]:
        """The operator's first, then the workers'. Where neither says anything yet, the demo."""
        specs = {spec.name: spec for spec in (self._default, *self._workers.models()) if spec}
        return list(specs.values()) or [MODELS["demo"]]

    def find(self, name: str | None) -> ModelSpec:
        if self._default and (name is None or is_named(self._default, name)):
            return self._default
        return pick_served(self.models(), name)
