"""Looks a target up and asks for its first tunnel, in a thread, while the command still imports trio.

The scout hands over no results, only connections with a request sent on each. When the dialer later makes the
very same request, it finds the answer waiting. So the scout may stop at any point, and reports no error: the
dialer reads the same answers or asks again, and acts on them as usual.
"""

import json
import time
from contextlib import suppress
from dataclasses import replace

from forward.credentials.access import Access
from forward.kube.queries import (
    PAGE_SIZE,
    SPDY_UPGRADE,
    USER_AGENT,
    Object,
    Query,
    portforward_path,
    with_parameters,
)
from forward.kube.trim import trim
from forward.model.errors import Forbidden, ForwardError
from forward.model.spec import ClusterSpec
from forward.model.target import Target, with_transport
from forward.net.hello import Hello
from forward.net.proxy_env import authority
from forward.resolve.rules import rule_for
from forward.wire.http1 import Headers, Reader, request_head

# The dialer waits for the scout, and its own timeouts run meanwhile. So the scout stops after this long.
SCOUT_SECONDS = 2
# The scout stops at a longer answer, and leaves the rest of it in the socket.
MAX_ANSWER = 4 * 1024 * 1024


class _Stop(Exception):
    """The scout can get no further."""


def scout(spec: ClusterSpec, server: Access, node: str | None, target: Target, hellos: list[Hello]) -> None:
    if target.all_namespaces:
        return
    transport = spec.plan(target, http=True).transports[0].name
    target = with_transport(replace(target, namespace=target.namespace or server.namespace), transport)
    view = _BlockingView(server, hellos, spec.cluster_domain, node)
    try:
        endpoints = rule_for(target)(target, view)
        if endpoints and transport == "portforward":
            view.send(b"POST", portforward_path(endpoints[0].namespace, endpoints[0].name), SPDY_UPGRADE)
    except (ForwardError, OSError):
        # Have the dialer ask again. What is missing or forbidden may not be so when the imports have ended,
        # and a broken connection tells its cause only to the first reader.
        for hello in [each for each in hellos if each.request]:
            hellos.remove(hello)
            hello.socket.close()


class _BlockingView:
    """A `View` that lists each query once, on a connection of its own."""

    def __init__(self, server: Access, hellos: list[Hello], cluster_domain: str, node: str | None) -> None:
        self.cluster_domain, self.node = cluster_domain, node
        self._server, self._unused = server, list(hellos)
        self._asked: dict[Query, Hello] = {}
        self._deadline = time.monotonic() + SCOUT_SECONDS

    def send(self, method: bytes, path: str, headers: Headers) -> Hello:
        """Send a request exactly as `ApiClient` would."""
        if not self._unused:
            raise _Stop
        server, hello = self._server, self._unused.pop()
        host = (b"Host", authority(server.host, server.port, secure=True))
        headers = [host, *server.headers, USER_AGENT, *headers]
        hello.send(request_head(method, (server.prefix + path).encode(), headers))
        return hello

    def expect(self, query: Query) -> None:
        if query not in self._asked:
            path = with_parameters(query.path, query.parameters | {"limit": PAGE_SIZE})
            self._asked[query] = self.send(b"GET", path, [(b"Accept", b"application/json")])

    def objects(self, query: Query) -> list[Object]:
        self.expect(query)
        status, body = self._response(self._asked[query])
        # The rule may know another way. For a named object the dialer does: it asks for that object alone.
        if status == 403 and not query.name:
            raise Forbidden(query.path)
        if status != 200 or (page := json.loads(body))["metadata"].get("continue"):
            raise _Stop
        return [trim(item) for item in page.get("items") or ()]

    def _response(self, hello: Hello) -> tuple[int, bytes]:
        reader = Reader(of_requests=False, max_head=MAX_ANSWER)
        if hello.answer:  # a rule may ask for the same objects twice
            reader.feed(bytes(hello.answer))
        while (head := reader.head()) is None:
            reader.feed(self._receive(hello))
        parts = []
        while (part := reader.body()) != b"":
            if part is None:
                reader.feed(self._receive(hello))
            else:
                parts.append(part)
        return head.status, b"".join(parts)

    def _receive(self, hello: Hello) -> bytes:
        seconds_left = self._deadline - time.monotonic()
        if seconds_left > 0 and len(hello.answer) < MAX_ANSWER:
            with suppress(TimeoutError):
                return hello.receive(seconds_left)
        raise _Stop
