"""Renders the daemon's `State` as Prometheus metrics.

Every label value is a name from the config or comes from a fixed set, so the number of series is bounded.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from forward.concurrency.threads import in_thread
from forward.daemon.state import State
from forward.daemon.status import unready_reasons, visible_forwards
from forward.engine import Forward
from forward.forwarders.stats import BUCKETS, Histogram

# Every reason for which a connection can fail. Each is exported as 0 from the start, because a series that
# first appears at 1 shows no increase, and an alert would miss it.
REASONS = (
    *("api", "config", "conflict", "credentials", "cut", "error", "forbidden", "invalid", "no_endpoint"),
    *("not_found", "overloaded", "pod_gone", "refused", "rejected", "response", "timeout", "tls"),
    *("unauthorized", "unavailable", "unsupported", "not_allowed"),
)

_BOUNDS = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]
_PROCESS = ProcessCollector(registry=None)


@dataclass
class _Snapshot(Collector):
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return [*self.metrics, *_PROCESS.collect()]


async def render(state: State) -> str:
    """Return the metrics in Prometheus's text format.

    The values are read with no `await` between them, so they agree with each other. They are formatted in a
    thread, so that a large scrape does not stall connections.
    """
    snapshot = _Snapshot([*_of_forwards(visible_forwards(state)), *_of_clusters(state), *_of_process(state)])
    return (await in_thread(lambda: generate_latest(snapshot))).decode()


def _of_forwards(forwards: Iterable[Forward]) -> list[Metric]:
    def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"forward_{name}", text, labels=["forward", *labels])

    def gauge(name: str, text: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"forward_{name}", text, labels=["forward"])

    def histogram(name: str, text: str) -> HistogramMetricFamily:
        return HistogramMetricFamily(f"forward_{name}_duration_seconds", text, labels=["forward"])

    metrics: list[Metric] = [
        connections := counter("connections", "Connections accepted."),
        active := gauge("connections_active", "Connections open now."),
        moved := counter("bytes", "Bytes received from clients, and sent to them.", "direction"),
        errors := counter("errors", "Failed connections and requests.", "reason"),
        connect := histogram("connect", "Time to get a stream to an endpoint."),
        requests := counter("http_requests", "HTTP requests answered.", "method", "code"),
        latency := histogram("http_request", "Time from a request's head to its response's."),
        endpoints := gauge("endpoints_ready", "Ready endpoints of the forward's targets."),
    ]
    for forward in forwards:
        name, stats = forward.spec.name, forward.stats
        connections.add_metric([name], stats.connections)
        active.add_metric([name], stats.active)
        moved.add_metric([name, "received"], stats.bytes_received)
        moved.add_metric([name, "sent"], stats.bytes_sent)
        for reason, count in (dict.fromkeys(REASONS, 0) | stats.errors).items():
            errors.add_metric([name, reason], count)
        for (method, code), count in stats.requests.items():
            requests.add_metric([name, method, str(code)], count)
        # An HTTP request that reuses a connection, or that uses /proxy, has no connect time.
        _observe(connect, name, stats.connect_seconds)
        _observe(latency, name, stats.request_seconds)
        if targets := forward.targets().values():
            endpoints.add_metric([name], len({each for target in targets for each in target.endpoints}))
    return metrics


def _observe(family: HistogramMetricFamily, name: str, histogram: Histogram) -> None:
    if any(histogram.counts):  # skip empty histograms, or each idle forward adds 34 series of zeros
        family.add_metric(
            [name], list(zip(_BOUNDS, accumulate(histogram.counts), strict=True)), histogram.sum
        )


def _of_clusters(state: State) -> list[Metric]:
    up = GaugeMetricFamily(
        "forward_cluster_up", "Whether the apiserver answers, and takes the credentials.", labels=["cluster"]
    )
    last_success = GaugeMetricFamily(
        "forward_cluster_last_success_timestamp_seconds", "When it last did.", labels=["cluster"]
    )
    for name, health in state.health.items():
        up.add_metric([name or ""], health.is_up)
        last_success.add_metric([name or ""], health.api.last_success or 0)
    tunnels = GaugeMetricFamily("forward_tunnels", "Open port-forward tunnels.", labels=["cluster", "state"])
    for name, dialers in state.engine.clusters.current().items():
        tunnels.add_metric([name or "", "idle"], dialers.tunnels.idle)
        tunnels.add_metric([name or "", "in_use"], dialers.tunnels.lent)
    return [up, last_success, tunnels, *_of_relays(state)]


def _of_relays(state: State) -> list[Metric]:
    up = GaugeMetricFamily(
        "forward_relay_link_up", "Whether there is a link to the relay.", labels=["cluster"]
    )
    resumptions = CounterMetricFamily(
        "forward_relay_link_resumptions",
        "Links to the relay that were lost and replaced.",
        labels=["cluster"],
    )
    for name, dialers in state.engine.clusters.current().items():
        if dialers.relay and (status := dialers.relay.status()):
            up.add_metric([name or ""], status.pod is not None)
            resumptions.add_metric([name or ""], status.resumptions)
    return [up, resumptions]


def _of_process(state: State) -> Iterator[Metric]:
    reloads = CounterMetricFamily("forward_config_reloads", "Reloads of the config file.", labels=["result"])
    for result, count in state.reloads.items():
        reloads.add_metric([result], count)
    yield reloads
    yield GaugeMetricFamily(
        "forward_config_last_reload_successful",
        "Whether the config in force is the one in the file.",
        state.reload_error is None,
    )
    yield GaugeMetricFamily("forward_ready", "Whether /readyz answers 200.", not unready_reasons(state))
    if state.config.ingress:
        in_sync = state.ingress_result is not None and state.ingress_error is None
        yield GaugeMetricFamily("forward_ingress_in_sync", "Whether the Ingress is as configured.", in_sync)
