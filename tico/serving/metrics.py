"""What /metrics shows, for Prometheus."""

from collections.abc import Collection, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tico.serving.served import Served

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_GAUGES = {
    "healthy": "0 if the device's last call failed.",
    "open_requests": "Requests that run or wait.",
    "running": "Sequences that are being computed.",
    "waiting": "Sequences or inputs that wait for their turn.",
    "pages": "Pages of the cache.",
    "free_pages": "Pages of the cache that no sequence holds.",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts and inputs.",
    "shared_tokens": "Tokens of prompts that were found in the cache.",
    "new_tokens": "Tokens that were generated.",
    "preemptions": "Times that a sequence gave up its pages.",
    "inputs": "Texts, images and recordings that were answered.",
    "batches": "Groups in which those were answered.",
}


class Metrics:
    def __init__(self, models: Collection[Served]) -> None:
        self._models, self.registry = models, CollectorRegistry()
        self._requests = Counter("tico_requests", "Ended requests.", ["route", "status"], registry=self.registry)
        self._seconds = self._histogram("tico_request_seconds", "From a request's start to its end.", "route")
        self.first_token = self._histogram("tico_first_token_seconds", "From its start to a first token.", "model")
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def record(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        stats = {
            model.name: {"healthy": model.failure is None, "open_requests": model.open_requests, **model.stats()}
            for model in self._models
        }
        for kind, meanings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for key, meaning in meanings.items():
                family = kind(f"tico_{key}", meaning, labels=["model"])
                for name in (name for name in stats if key in stats[name]):
                    family.add_metric([name], stats[name][key])
                yield family

    def _histogram(self, name: str, meaning: str, label: str) -> Histogram:
        return Histogram(name, meaning, [label], registry=self.registry, buckets=_SECONDS)
