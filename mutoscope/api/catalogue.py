"""The models that a deployment serves."""

from mutoscope.models.resolve import is_named, pick_served
from mutoscope.models.spec import ModelSpec
from mutoscope.models.table import MODELS
from mutoscope.scheduler.workers import Workers


class Catalogue:
    def __init__(self, workers: Workers, default: ModelSpec | None) -> None:
        self._workers = workers
        self._default = default
        self._first_seen: dict[str, int] = {}  # the order in which the workers' models came

    def models(self) -> list[ModelSpec]:
        """The first is the default: the operator's, or else the first that a worker had, or else the demo."""
        served = self._workers.models()
        for spec in served:
            self._first_seen.setdefault(spec.name, len(self._first_seen))
        served.sort(key=lambda spec: self._first_seen[spec.name])
        specs = {spec.name: spec for spec in (self._default, *served) if spec}
        return list(specs.values()) or [MODELS["demo"]]

    def find(self, name: str | None) -> ModelSpec:
        if self._default and (name is None or is_named(self._default, name)):
            return self._default
        return pick_served(self.models(), name)
