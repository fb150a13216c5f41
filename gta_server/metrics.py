"""Prometheus metrics. Names follow vLLM's, and no label holds a user's text."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from gta_server.errors import BusyError, UpstreamError
from gta_server.settings import NO_STEERING

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 30, 60, 300)
SCORES = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.99)
FINISH_REASONS = ("stop", "length", "content_filter", "tool_calls", "cancelled", "error")


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"gta_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"gta_{name}", meaning, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(
                f"gta_{name}_seconds", meaning, labels, registry=registry, buckets=SECONDS
            )

        self.requests = counter("requests", "Generation requests that ended.", "finish_reason")
        self.running = gauge("num_requests_running", "Requests in the batch.")
        self.waiting = gauge("num_requests_waiting", "Requests queued for the batch.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of admitted requests.")
        self.generation_tokens = counter("generation_tokens", "Tokens released to clients.")
        self.first_token = seconds("time_to_first_token", "From arrival to the first text.")
        self.inter_token = seconds("inter_token_latency", "Time between chunks, per token.")
        self.end_to_end = seconds("e2e_request_latency", "From arrival to the last chunk.")
        self.queue_time = seconds("request_queue_time", "From arrival to joining the batch.")
        self.interventions = counter("interventions", "Gate hits.", "method", "outcome")
        self.intervened = counter("intervened_requests", "Requests with an intervention.")
        self.discarded_tokens = counter("discarded_tokens", "Tokens drawn, then rewound.")
        self.gate_latency = seconds("gate_latency", "One batched pass of the gate.")
        self.steering_latency = seconds("steering_latency", "One batched reweighting.", "method")
        self.gate_score = Histogram(
            "gta_gate_score", "Scores of generated words.", registry=registry, buckets=SCORES
        )

    def declare(self, methods: Iterable[str]) -> None:
        """Start every series at 0, so that `rate()` sees its first event."""
        for reason in FINISH_REASONS:
            self.requests.labels(reason)
        for method in methods:
            self.steering_latency.labels(method)
            self.interventions.labels(method, "repaired")
            self.interventions.labels(method, "stopped")
        self.interventions.labels(NO_STEERING, "stopped")


class RequestMeter:
    """Records the life of one generation request, from its arrival."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._arrived = time.perf_counter()
        self._last_release: float | None = None
        self._released_tokens = 0
        self._intervened = False

    @contextmanager
    def opening(self) -> Iterator[None]:
        """An upstream can fail a request before it is a stream."""
        try:
            yield
        except (UpstreamError, BusyError):
            self.ended("error")
            raise

    def admitted(self, prompt_tokens: int) -> None:
        self._metrics.queue_time.observe(time.perf_counter() - self._arrived)
        self.prompted(prompt_tokens)

    def prompted(self, tokens: int) -> None:
        self._metrics.prompt_tokens.inc(tokens)

    def scored(self, score: float) -> None:
        self._metrics.gate_score.observe(score)

    def discarded(self, tokens: int) -> None:
        self._metrics.discarded_tokens.inc(tokens)

    def intervened(self, method: str, *, repaired: bool) -> None:
        self._metrics.interventions.labels(method, "repaired" if repaired else "stopped").inc()
        if not self._intervened:
            self._metrics.intervened.inc()
            self._intervened = True

    def released(self, total_tokens: int) -> None:
        now, count = time.perf_counter(), total_tokens - self._released_tokens
        if count <= 0:
            return
        if self._last_release is None:
            self._metrics.first_token.observe(now - self._arrived)
        else:
            for _ in range(count):
                self._metrics.inter_token.observe((now - self._last_release) / count)
        self._metrics.generation_tokens.inc(count)
        self._last_release, self._released_tokens = now, total_tokens

    def ended(self, reason: str) -> None:
        self._metrics.requests.labels(reason).inc()
        if reason not in ("cancelled", "error"):
            self._metrics.end_to_end.observe(time.perf_counter() - self._arrived)


class TextMeter(RequestMeter):
    """For text that GTA only gates. It has no tokens, and its pace is the sender's."""

    def admitted(self, prompt_tokens: int) -> None:
        pass

    def discarded(self, tokens: int) -> None:
        pass

    def released(self, total_tokens: int) -> None:
        pass

    def ended(self, reason: str) -> None:
        self._metrics.requests.labels(reason).inc()


class PartMeter(TextMeter):
    """For one part of a forwarded reply, which counts as a request only as a whole."""

    def ended(self, reason: str) -> None:
        pass
