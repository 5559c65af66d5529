"""The relay's probes and metrics.

No metric is labelled by destination or client, so the number of time series is bounded.
"""

from collections.abc import Iterator, Mapping

import trio
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from forward.http.server import METRICS_TYPE, AdminServer, Answer
from forward.net.sockets import SocketStream
from forward.relay.server import Server
from forward.wire.http1 import Head


class Admin(AdminServer, Collector):
    def __init__(self, server: Server, nursery: trio.Nursery) -> None:
        super().__init__(nursery)
        self._server = server
        self._process = ProcessCollector(registry=None)

    async def answer(self, path: str, request: Head, client: SocketStream) -> Answer:
        if path not in ("/livez", "/readyz", "/metrics"):
            return Answer(404, "no such path; there are: /livez, /readyz, /metrics\n")
        if request.method not in (b"GET", b"HEAD"):
            return Answer(405, f"{path} takes GET, HEAD\n", headers=[("Allow", "GET, HEAD")])
        if path == "/metrics":
            return Answer(200, generate_latest(self).decode(), METRICS_TYPE)
        return (
            Answer(503, "draining\n")
            if path == "/readyz" and self._server.is_draining
            else Answer(200, "ok\n")
        )

    def collect(self) -> Iterator[Metric]:
        server, totals = self._server, self._server.totals
        linked = sum(carrier.is_linked for carrier in server.sessions.values())
        sessions = {"linked": linked, "unlinked": len(server.sessions) - linked}
        moved = {
            "sent": totals.bytes_sent + sum(each.bytes_sent for each in server.destinations),
            "received": totals.bytes_received + sum(each.bytes_received for each in server.destinations),
        }
        budget = {"used": server.budget.used, "free": server.budget.free}
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield _labelled(gauge, "sessions", "Sessions now.", "state", sessions)
        yield _labelled(counter, "sessions_ended", "Sessions that have ended.", "reason", totals.sessions)
        yield counter("forward_relay_resumptions", "Sessions carried on over a new link.", totals.resumptions)
        yield gauge("forward_relay_connections_active", "Connections open now.", server.connections)
        yield _labelled(counter, "connections", "Connections that have ended.", "result", totals.connections)
        yield _labelled(
            counter, "bytes", "Bytes sent to destinations, and received from them.", "direction", moved
        )
        yield _labelled(gauge, "budget_bytes", "The memory by which windows may grow.", "state", budget)
        yield from self._process.collect()


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    text: str,
    label: str,
    values: Mapping[str, int],
) -> Metric:
    family = kind(f"forward_relay_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
