"""Defines the Prometheus metrics that /metrics reports."""

from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from fastdeploy_vl.core.reply import Reply
from fastdeploy_vl.engine.engine import Engine
from fastdeploy_vl.server.budget import Budget

_BUCKET_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self, engine: Engine, places: Budget) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            Gauge(f"fastdeploy_vl_{name}", text, registry=self.registry).set_function(read)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"fastdeploy_vl_{name}", text, labels, registry=self.registry)

        def seconds(name: str, text: str) -> Histogram:
            full_name = f"fastdeploy_vl_{name}_seconds"
            return Histogram(full_name, text, registry=self.registry, buckets=_BUCKET_SECONDS)

        def count_waiting() -> int:
            return max(places.used - engine.usage().running, 0)

        gauge("requests_running", "Choices that hold cache blocks.", lambda: engine.usage().running)
        gauge("requests_waiting", "Choices that are being prepared, or wait for their turn.", count_waiting)
        gauge("kv_blocks", "Blocks of the KV cache.", lambda: engine.usage().blocks)
        gauge("kv_blocks_free", "Blocks that no request holds.", lambda: engine.usage().free_blocks)
        gauge("preemptions", "Times that a request gave up its blocks.", lambda: engine.usage().preemptions)

        self.requests = counter("requests", "POST requests by outcome; 499 is a disconnect.", "status")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished requests.")
        self._completion_tokens = counter("completion_tokens", "Tokens generated for finished requests.")
        self._first_token = seconds("time_to_first_token", "From queueing to a choice's first token.")
        self._duration = seconds("request_duration", "From queueing to a choice's last token.")

    def finished(self, replies: Sequence[Reply], prompt_tokens: int) -> None:
        """Records a request that has been answered."""
        self._prompt_tokens.inc(prompt_tokens)
        for reply in replies:
            self._completion_tokens.inc(len(reply.token_ids))
            self._first_token.observe(reply.timings.first_token)
            self._duration.observe(reply.timings.total)
