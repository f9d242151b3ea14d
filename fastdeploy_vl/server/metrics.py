"""What /metrics reports."""

from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from fastdeploy_vl.core.reply import Reply
from fastdeploy_vl.engine.engine import Engine
from fastdeploy_vl.server.budget import Budget

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self, engine: Engine, places: Budget) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "requests_running": ("Choices that hold cache blocks.", lambda: engine.usage().running),
            "requests_waiting": (
                "Choices that are being prepared, or wait for their turn.",
                lambda: max(places.used - engine.usage().running, 0),
            ),
            "kv_blocks": ("Blocks of the KV cache.", lambda: engine.usage().blocks),
            "kv_blocks_free": ("Blocks that no request holds.", lambda: engine.usage().free_blocks),
            "preemptions": ("Times that a request gave up its blocks.", lambda: engine.usage().preemptions),
        }
        for name, (text, read) in gauges.items():
            Gauge(f"fastdeploy_vl_{name}", text, registry=registry).set_function(read)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"fastdeploy_vl_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"fastdeploy_vl_{name}_seconds", text, registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "POST requests by outcome; 499 is a disconnect.", "status")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished requests.")
        self._completion_tokens = counter("completion_tokens", "Tokens generated for finished requests.")
        self._first_token = seconds("time_to_first_token", "From queueing to a choice's first token.")
        self._duration = seconds("request_duration", "From queueing to a choice's last token.")

    def finished(self, replies: Sequence[Reply], prompt_tokens: int) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        for reply in replies:
            self._completion_tokens.inc(len(reply.token_ids))
            self._first_token.observe(reply.timings.first_token)
            self._duration.observe(reply.timings.total)
