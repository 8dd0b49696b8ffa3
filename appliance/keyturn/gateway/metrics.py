"""Metrics, for the operator alone.

No label holds a tenant, a user or anything that a caller chose. Nothing is timed, and tokens are
added only when a request ends, since the time to a first token would show a cache hit.
"""

from prometheus_client import CollectorRegistry, Counter, Gauge, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.in_flight = self.gauge("requests_in_flight", "Generations that hold a slot.")
        self.responses = self._counter("responses", "HTTP responses.", "route", "status")
        self._requests = self._counter("requests", "Generations that ended.", "plan", "outcome")
        self._tokens = self._counter("tokens", "Tokens of generations that ended.", "plan", "kind")

    def count(self, plan: str, outcome: str, prompt: int = 0, completion: int = 0) -> None:
        self._requests.labels(plan, outcome).inc()
        self._tokens.labels(plan, "prompt").inc(prompt)
        self._tokens.labels(plan, "completion").inc(completion)

    def gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(name, meaning, namespace="keyturn", registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="keyturn", registry=self.registry)
