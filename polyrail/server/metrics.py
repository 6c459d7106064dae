"""What `/metrics` reports."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from polyrail import AsyncEngine

Kind = type[GaugeMetricFamily | CounterMetricFamily]

SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]


class Metrics:
    def __init__(self, engines: Mapping[str, AsyncEngine]) -> None:
        self._engines = engines
        self.registry = registry = CollectorRegistry()
        self.responses = Counter(
            "polyrail_http_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self.prompt_tokens = Counter(
            "polyrail_prompt_tokens", "Tokens in the prompts accepted", registry=registry
        )
        self.generated_tokens = Counter(
            "polyrail_generated_tokens", "Tokens in the answers", registry=registry
        )
        self._first, self._next, self.queue_time, self.latency = (
            Histogram(f"polyrail_{name}_seconds", about, buckets=SECONDS, registry=registry)
            for name, about in [
                ("time_to_first_token", "From a prompt's acceptance to its first token"),
                ("inter_token_latency", "Between two steps that serve a prompt"),
                ("request_queue_time", "From a request's acceptance to its first step"),
                ("e2e_request_latency", "From a request's headers to the end of its answer"),
            ]
        )
        ProcessCollector(registry=registry)
        registry.register(self)
        for engine in engines.values():
            if "generate" in engine.info.tasks:
                engine.on_token(self._observe)

    def collect(self) -> Iterator[Metric]:
        """With several models, each engine's figures get a `model` label."""
        labels = ["model"] if len(self._engines) > 1 else []
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for model, engine in self._engines.items():
            for kind, name, about, value in _figures(engine):
                family = families.setdefault(name, kind(f"polyrail_{name}", about, labels=labels))
                family.add_metric([model] if labels else [], value)
        yield from families.values()

    def _observe(self, seconds: float, first: bool) -> None:
        (self._first if first else self._next).observe(seconds)


def _figures(engine: AsyncEngine) -> Iterator[tuple[Kind, str, str, float]]:
    stats, (running, waiting) = engine.stats(), engine.count_requests()
    used = 1 - stats.free_blocks / stats.total_blocks
    for gauge in [
        ("requests_running", "Prompts that have had a token", running),
        ("requests_waiting", "Prompts that wait for their first token", waiting),
        ("kv_cache_blocks", "Blocks in the KV cache", stats.total_blocks),
        ("kv_cache_free_blocks", "Blocks that no request uses", stats.free_blocks),
        ("kv_cache_usage_ratio", "The share of blocks in use", used),
    ]:
        yield GaugeMetricFamily, *gauge
    for counter in [
        ("prefix_hit_tokens", "Tokens found in the prefix cache", stats.prefix_hit_tokens),
        ("preemptions", "Times that a request gave up its blocks", stats.preemptions),
        ("drafted_tokens", "Draft tokens that were verified", stats.drafted_tokens),
        ("accepted_tokens", "Draft tokens that were accepted", stats.accepted_tokens),
    ]:
        yield CounterMetricFamily, *counter
