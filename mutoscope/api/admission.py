"""From a client's fields to a committed job."""

import io
from typing import Any

from mutoscope.api.bodies import upload
from mutoscope.errors import RequestError
from mutoscope.models.loras import find_lora
from mutoscope.models.resolve import is_named, resolve
from mutoscope.models.spec import ModelSpec
from mutoscope.request import IMAGES, ResolvedRequest, VideoRequest, parse_request
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.jobs import Job, new_id


class Admission:
    def __init__(self, backend: Backend, default: ModelSpec) -> None:
        self._backend, self._default = backend, default

    def models(self) -> list[ModelSpec]:
        return [self._default]

    def submit(self, fields: dict[str, Any]) -> Job:
        uploads = {field: upload(fields[field], field) for field in IMAGES if fields.get(field) is not None}
        request, job_id = self._resolve(parse_request(fields | uploads)), new_id()
        try:
            for field, data in uploads.items():
                self._backend.storage.put(f"{job_id}/{field}", io.BytesIO(data))
        except OSError:
            self._backend.storage.remove(job_id)
            raise
        job = self._backend.jobs.add(job_id, request)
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
        for lora in request.lora:
            find_lora(lora.name, settings.lora_dir, paths=False)
        for field, amount, limit, unit in (
            ("prompt", len(resolved.prompt), settings.max_prompt_chars, "characters"),
            ("negative_prompt", len(resolved.negative_prompt), settings.max_prompt_chars, "characters"),
            ("size", resolved.width * resolved.height, settings.max_pixels, "pixels"),
            ("num_inference_steps", resolved.num_inference_steps, settings.max_steps, "steps"),
        ):
            if amount > limit:
                raise RequestError(f"this server takes at most {limit:.10g} {unit}, not {amount:.10g}", field)
        return resolved
