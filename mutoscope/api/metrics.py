"""Prometheus metrics, read from the database at each scrape. Every API process gives the same figures."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from mutoscope.api.catalogue import Catalogue
from mutoscope.scheduler.backend import Backend
from mutoscope.scheduler.tallies import BUCKETS


class Metrics(Collector):
    def __init__(self, backend: Backend, catalogue: Catalogue) -> None:
        self._backend, self._catalogue = backend, catalogue

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._tallies()

    def _gauges(self) -> Iterator[Metric]:
        queued = {model: (count, age) for model, count, age in self._backend.jobs.queues()}
        workers = self._backend.workers.alive()
        models = sorted({spec.name for spec in self._catalogue.models()} | queued.keys())
        for name, text, values in (
            ("queue_depth", "Jobs that wait.", {model: pair[0] for model, pair in queued.items()}),
            (
                "queue_oldest_seconds",
                "The age of the oldest job that waits.",
                {m: pair[1] for m, pair in queued.items()},
            ),
            ("workers_ready", "Workers that take jobs.", Counter(w.model for w in workers if w.state == "ready")),
            ("workers_busy", "Workers with a job.", Counter(w.model for w in workers if w.video_id)),
            (
                "workers_failing",
                "Workers that have stopped taking jobs.",
                Counter(w.model for w in workers if w.state == "failing"),
            ),
        ):
            gauge = GaugeMetricFamily(f"mutoscope_{name}", text, labels=["model"])
            for model in models:
                gauge.add_metric([model], values.get(model, 0))
            yield gauge

    def _tallies(self) -> Iterator[Metric]:
        counters = {
            "ended": CounterMetricFamily("mutoscope_jobs_ended", "Jobs that have ended.", labels=["model", "status"]),
            "failures": CounterMetricFamily("mutoscope_failures", "Jobs that failed.", labels=["model", "code"]),
        }
        histograms = {
            "wait": HistogramMetricFamily("mutoscope_queue_wait_seconds", "From submit to start.", labels=["model"]),
            "stage": HistogramMetricFamily("mutoscope_stage_seconds", "Time in each stage.", labels=["model", "stage"]),
        }
        series: dict[tuple[str, str, str], dict[str, float]] = defaultdict(dict)
        for row in self._backend.jobs.tallies.read():
            series[row.metric, row.model, row.label][row.part] = row.value
        for (metric, model, label), parts in sorted(series.items()):
            if metric in counters:
                counters[metric].add_metric([model, label], parts[""])
            elif metric in histograms:
                totals = itertools.accumulate(parts.get(str(bound), 0) for bound in BUCKETS)
                histograms[metric].add_metric(
                    [model, label], list(zip(map(floatToGoString, BUCKETS), totals, strict=True)), parts["sum"]
                )
        yield from (*counters.values(), *histograms.values())
