"""What `/metrics` reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvstore.server.worker import ModelWorker

_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)


class ServerMetrics(Collector):
    def __init__(self, worker: ModelWorker) -> None:
        self._worker, self.registry = worker, CollectorRegistry()
        self.registry.register(self)
        self.requests = Counter("kvstore_requests", "Generating requests", ["route", "status"], registry=self.registry)
        self.tokens = Counter("kvstore_tokens", "Tokens, as usage counts them", ["kind"], registry=self.registry)
        self.choices = Gauge("kvstore_open_choices", "Answers that wait or run", registry=self.registry)
        self.first_token = Histogram(
            "kvstore_first_token_seconds", "From a body to its first token", buckets=_SECONDS, registry=self.registry
        )

    def collect(self) -> Iterator[Metric]:
        if (scheduler := self._worker.scheduler) is not None:
            stats = scheduler.stats()
            yield CounterMetricFamily("kvstore_steps", "Steps of the scheduler", stats.steps)
            yield CounterMetricFamily("kvstore_preemptions", "Answers set back by a full cache", stats.preemptions)
            yield GaugeMetricFamily("kvstore_cache_bytes", "Blocks of the running answers", stats.used_bytes)
            yield GaugeMetricFamily("kvstore_original_bytes", "Their originals, under refine", stats.original_bytes)
