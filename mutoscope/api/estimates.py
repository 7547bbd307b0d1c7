"""How long a job has left: each job ahead of it is priced by its own size, at the pace of recent ones."""

import heapq
import statistics
import time
from typing import NamedTuple

from mutoscope.request import rough_work
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.records import Job

_HORIZON = 64  # queued jobs that are priced one by one. Later ones are taken to be like them
_KEPT_SECONDS = 1.0


class _Forecast(NamedTuple):
    seconds_per_work: float
    starts: dict[str, float]  # seconds until each job within the horizon starts
    next_start: float  # of the first job beyond it
    seconds_between_starts: float
    made_at: float


class Estimates:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._forecasts: dict[str, _Forecast | None] = {}  # by model

    def seconds_left(self, job: Job, position: int | None) -> float | None:
        """None until a job of its model has completed, and while no worker could take it."""
        if job.completed_at or job.stream:
            return None
        measured = _left_by_progress(job)
        if measured is not None:
            return measured
        forecast = self._forecast_for(job, position)
        if forecast is None:
            return None
        own = forecast.seconds_per_work * rough_work(job.request)
        if position is None:
            return own
        if job.id in forecast.starts:
            return forecast.starts[job.id] + own
        beyond = max(0, position - 1 - len(forecast.starts))
        return forecast.next_start + beyond * forecast.seconds_between_starts + own

    def _forecast_for(self, job: Job, position: int | None) -> _Forecast | None:
        forecast = self._forecasts.get(job.model)
        if forecast and time.monotonic() - forecast.made_at < _KEPT_SECONDS:
            is_within_horizon = position is not None and position <= _HORIZON
            if job.id in forecast.starts or not is_within_horizon:
                return forecast
        forecast = self._forecast(job.model)
        self._forecasts[job.model] = forecast
        return forecast

    def _forecast(self, model: str) -> _Forecast | None:
        jobs = self._backend.jobs
        workers = [worker for worker in self._backend.workers.alive() if worker.model == model]
        able = [worker for worker in workers if worker.state == "ready"]
        recent = jobs.recent(model) if able else []
        if not recent:
            return None
        pace = sum(job.run_seconds for job in recent) / sum(rough_work(job.request) for job in recent)

        free_at = [_left(job, pace) for job in jobs.running(model)]
        free_at += [0.0] * (len(able) - len(free_at))
        heapq.heapify(free_at)
        starts = {}
        lengths = []
        for job in jobs.turns.next_up(model, jobs.turns.lanes(model, with_depths=True), _HORIZON):
            starts[job.id] = free_at[0]
            lengths.append(_left(job, pace))
            heapq.heapreplace(free_at, free_at[0] + lengths[-1])
        between_starts = statistics.fmean(lengths or [0.0]) / len(free_at)
        return _Forecast(pace, starts, free_at[0], between_starts, time.monotonic())


def _left(job: Job, seconds_per_work: float) -> float:
    measured = _left_by_progress(job)
    return seconds_per_work * rough_work(job.request) if measured is None else measured


def _left_by_progress(job: Job) -> float | None:
    if job.progress < 5 or job.started_at is None or job.stepped_at is None:
        return None
    return (job.stepped_at - job.started_at) * (100 - job.progress) / job.progress
