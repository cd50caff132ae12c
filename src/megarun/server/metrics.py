"""What `/metrics` reports, in Prometheus's format."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from megarun.engine.scheduler.messages import Stats
from megarun.results import Delta

_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]
# By the field of `Stats` that each reports.
_GAUGES = {
    "num_running": ("sequences_running", "Sequences that hold cache blocks."),
    "num_waiting": ("sequences_waiting", "Sequences in the queue."),
    "num_blocks": ("cache_blocks", "Blocks in the attention cache."),
    "num_used_blocks": ("cache_blocks_used", "Blocks that sequences hold."),
}
_COUNTERS = {
    "num_prompt_tokens": ("prompt_tokens", "Tokens in admitted prompts."),
    "num_cache_hit_tokens": ("cache_hit_tokens", "Prompt tokens found in the prefix cache."),
    "num_new_tokens": ("generated_tokens", "Tokens generated."),
    "num_preemptions": ("preemptions", "Times that a sequence lost its blocks to another."),
    "num_drafted_tokens": ("drafted_tokens", "Tokens that speculation proposed."),
    "num_accepted_tokens": ("accepted_tokens", "Proposed tokens that were right."),
    "num_steps": ("steps", "Steps of the engine."),
}


class Metrics(Collector):
    def __init__(self, read_stats: Callable[[], Stats]) -> None:
        self._read_stats = read_stats
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "megarun_requests",
            "Requests, by their HTTP status or its gRPC equivalent; 499 if the client left first.",
            ["status"],
            registry=registry,
        )
        gauge = partial(Gauge, namespace="megarun", registry=registry)
        self.admitted = gauge(
            "sequences_admitted",
            "Sequences of unanswered requests, which count against --max-queue.",
        )
        self.request_bytes = gauge("request_memory_bytes", "What counts against --request-memory.")
        self.connections = gauge("connections", "Open HTTP connections.")
        histogram = partial(Histogram, namespace="megarun", buckets=_SECONDS, registry=registry)
        self.first_token_seconds = histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to the first token of each choice.",
        )
        self.token_seconds = histogram(
            "time_per_token_seconds", "The mean time between the tokens of each finished choice."
        )
        self.queue_seconds = histogram(
            "queue_time_seconds", "How long each answered prompt waited for its first step."
        )
        self.request_seconds = histogram(
            "request_time_seconds", "From arrival to end, of requests that reached the engine."
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        stats = self._read_stats()
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, description) in table.items():
                yield family(f"megarun_{name}", description, getattr(stats, field))


class Stopwatch:
    """Times the choices of one request."""

    def __init__(self, metrics: Metrics, since: float) -> None:
        self._metrics = metrics
        self._since = since
        # When each choice's first token came, and how many have come after it.
        self._choices: dict[tuple[int, int], tuple[float, int]] = {}

    def tick(self, row: int, delta: Delta) -> None:
        if not delta.token_ids:
            return
        now, key = time.monotonic(), (row, delta.index)
        if key in self._choices:
            first, count = self._choices[key]
            count += len(delta.token_ids)
        else:
            first, count = now, 0
            self._metrics.first_token_seconds.observe(now - self._since)
        self._choices[key] = first, count
        if delta.finish_reason and count:
            self._metrics.token_seconds.observe((now - first) / count)
