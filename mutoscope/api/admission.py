"""From a client's fields to a committed job."""

from typing import Any

from mutoscope.errors import RequestError
from mutoscope.models.resolve import is_named, resolve
from mutoscope.models.spec import ModelSpec
from mutoscope.request import ResolvedRequest, VideoRequest, parse_request
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.jobs import Job, new_id


class Admission:
    def __init__(self, backend: Backend, default: ModelSpec) -> None:
        self._backend, self._default = backend, default

    def models(self) -> list[ModelSpec]:
        return [self._default]

    def submit(self, fields: dict[str, Any]) -> Job:
        request = self._resolve(parse_request(fields))
        job = self._backend.jobs.add(new_id(), request)
        self._backend.bell.ring(request.model)
        return job

    def _resolve(self, request: VideoRequest) -> ResolvedRequest:
        models = self.models()
        spec = next((spec for spec in models if request.model is None or is_named(spec, request.model)), None)
        if spec is None:
            served = ", ".join(spec.name for spec in models)
            raise RequestError(f"{str(request.model)[:80]!r} is not served here; this server has {served}", "model")
        resolved = resolve(spec, request)
        settings = self._backend.settings
        for field, amount, limit, unit in (
            ("prompt", len(resolved.prompt), settings.max_prompt_chars, "characters"),
            ("negative_prompt", len(resolved.negative_prompt), settings.max_prompt_chars, "characters"),
            ("size", resolved.width * resolved.height, settings.max_pixels, "pixels"),
            ("num_inference_steps", resolved.num_inference_steps, settings.max_steps, "steps"),
        ):
            if amount > limit:
                raise RequestError(f"this server takes at most {limit:.10g} {unit}, not {amount:.10g}", field)
        return resolved
