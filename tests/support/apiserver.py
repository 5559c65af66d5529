"""A scripted apiserver, for logic and for the faults that a real cluster cannot give on demand.

    async with Apiserver().running() as api:        # or: with Apiserver().in_thread() as api
        api.add_pod("web-0", {8080: web(b"hello")}, labels={"app": "web"})
        api.add_service("web", {"app": "web"}, {80: 8080})
        api.fail(429, "list", "endpointslices", retry_after=1)
        ... api.kubeconfig() ... api.requests

It shares no code with the product, so that a mistake is not made on both sides.
"""

import base64
import contextlib
import functools
import json
import math
import queue
import ssl
import threading
from dataclasses import dataclass

import h11
import trio
from websockets.utils import accept_key

from tests.support import rest
from tests.support.exchange import Peer
from tests.support.links import Link, WebSocketLink
from tests.support.objects import Store
from tests.support.proxy import proxy
from tests.support.rest import Refusal, Request
from tests.support.runtime import MANNERS, PodGone

PORT_FORWARD = "portforward.k8s.io"
BOOKMARK_SECONDS = 60


@dataclass
class Fault:
    status: int | None  # None hangs
    verb: str | None
    resource: str | None
    times: float
    message: str | None = None
    retry_after: int | None = None

    def applies_to(self, request):
        return (
            self.times > 0 and self.verb in (None, request.verb) and self.resource in (None, request.resource)
        )


@dataclass(eq=False)
class Watch:
    request: Request
    fate: str | None = None


class Apiserver(Store):
    """With `tls`, it serves HTTPS under `self.ca`, and demands `self.token`, which may be changed.

    `manner` is a key of `runtime.MANNERS`, and `second` is how long the runtime's second lasts.
    """

    def __init__(self, tls=False, manner="containerd-1.6", second=1):
        super().__init__()
        self.manner, self.second = manner, second
        self.konnectivity = False  # whether /proxy dials through it
        self.sends_bookmarks = True
        self._swallowed_connections = set()
        self._links, self._lost_sandboxes, self._swallowed = [], {}, {}
        self.requests, self.tunnels, self.watches, self.faults = [], [], [], []
        self.page_size = None  # makes pages shorter than asked for
        self.token = self.ca = self._tls = None
        self.handlers, self._connections, self._oldest_version = {}, set(), 0
        if tls:
            import trustme  # the demo runs without the test dependencies

            self.token, self.ca = "scripted-token", trustme.CA()
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.ca.issue_cert("127.0.0.1", "localhost").configure_cert(self._tls)
        self.put({"kind": "Namespace", "metadata": {"name": "default"}})

    # Running it

    @contextlib.asynccontextmanager
    async def running(self):
        async with trio.open_nursery() as nursery:
            self._pods = nursery
            listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
            await nursery.start(trio.serve_listeners, self._serve, listeners)
            self.port = listeners[0].socket.getsockname()[1]
            self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"
            failure = None
            try:
                yield self
            except BaseException as error:  # raised below, so that the test sees no group round it
                failure = error
            nursery.cancel_scope.cancel()
        if failure:
            raise failure

    @contextlib.contextmanager
    def in_thread(self):
        """For blocking callers. While it runs, make changes through `api.call(api.delete, "pods", "x")`."""
        started, stop = queue.Queue(), trio.Event()

        async def main():
            async with self.running():
                started.put(trio.lowlevel.current_trio_token())
                await stop.wait()

        thread = threading.Thread(target=trio.run, args=[main], daemon=True)
        thread.start()
        self._trio_token = started.get(timeout=30)
        try:
            yield self
        finally:
            self.call(stop.set)
            thread.join()

    def call(self, function, *arguments, **options):
        call = functools.partial(function, *arguments, **options)
        return trio.from_thread.run_sync(call, trio_token=self._trio_token)

    def kubeconfig(self):
        cluster = {"server": self.url}
        if self.ca:
            cluster["certificate-authority-data"] = base64.b64encode(self.ca.cert_pem.bytes()).decode()
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "scripted",
            "contexts": [{"name": "scripted", "context": {"cluster": "scripted", "user": "scripted"}}],
            "clusters": [{"name": "scripted", "cluster": cluster}],
            "users": [{"name": "scripted", "user": {"token": self.token} if self.token else {}}],
        }

    def write_kubeconfig(self, path):
        path.write_text(json.dumps(self.kubeconfig()))
        return path

    # Its contents; see also `put`, `get` and `delete`

    def add_pod(self, name, handlers, labels=None, port_names=None, namespace="default", ready=True):
        """`handlers` maps a port to `async def handler(stream)`, which may raise ConnectionResetError.

        Other ports refuse. `port_names` is like {"http": 8080}. The map is kept, so a test may change it.
        """
        ports = [{"name": n, "containerPort": p, "protocol": "TCP"} for n, p in (port_names or {}).items()]
        named = (port_names or {}).values()
        ports += [{"containerPort": port, "protocol": "TCP"} for port in handlers if port not in named]
        number = len(self.handlers)
        pod = {
            "kind": "Pod",
            "metadata": {"name": name, "namespace": namespace, "labels": labels or {}},
            "spec": {"nodeName": "node", "containers": [{"name": "main", "ports": ports}]},
            "status": {
                "phase": "Running",
                "podIP": f"127.1.{number // 250}.{number % 250 + 1}",
                "conditions": [{"type": "Ready", "status": str(ready)}],
            },
        }
        pod = self.put(pod)
        self.handlers[pod["metadata"]["uid"]] = handlers
        return pod

    def set_ready(self, name, ready, namespace="default"):
        pod = self.get("pods", name, namespace)
        pod["status"]["conditions"] = [{"type": "Ready", "status": str(ready)}]
        self.put(pod)

    def add_service(self, name, selector, ports, labels=None, namespace="default"):
        """`ports` maps a port, or a (name, port), to its targetPort. Its EndpointSlices follow its pods."""
        entries = [
            {"protocol": "TCP", "targetPort": target}
            | ({"name": port[0], "port": port[1]} if isinstance(port, tuple) else {"port": port})
            for port, target in ports.items()
        ]
        metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
        spec = {"type": "ClusterIP", "clusterIP": "127.2.0.1", "selector": selector, "ports": entries}
        return self.put({"kind": "Service", "metadata": metadata, "spec": spec})

    def add_node(self, name, handlers):
        node = self.put({"kind": "Node", "metadata": {"name": name}})
        self.handlers[node["metadata"]["uid"]] = handlers

    def seen(self, verb=None, resource=None):
        """The logged requests of one kind."""
        return [r for r in self.requests if verb in (None, r.verb) and resource in (None, r.resource)]

    # Faults. None matches any verb or resource; `api.faults.clear()` ends them all.

    def fail(self, status, verb=None, resource=None, times=1, message=None, retry_after=None):
        self.faults.append(Fault(status, verb, resource, times, message, retry_after))

    def forbid(self, verb=None, resource=None):
        self.fail(403, verb, resource, math.inf)

    def hang(self, verb=None, resource=None, times=1):
        """Take the request and never answer."""
        self.fail(None, verb, resource, times)

    def end_watches(self):
        self._doom_watches("end")

    def hang_watches(self):
        """Open watches say nothing more, and outlast their `timeoutSeconds`."""
        self._doom_watches("hang")

    def expire_watches(self):
        """Forget the history: open watches, and new ones from an old version, get a 410 ERROR event."""
        self.history.append((None, None, None))
        self._oldest_version = self.version
        self._doom_watches("expire")

    def cut_connections(self):
        """Close every connection, tunnels too, as a restart does."""
        for scope in self._connections:
            scope.cancel()

    def swallow_connections(self):
        """Every open connection goes silent, as behind a middlebox that has forgotten it. New ones work."""
        self._swallowed_connections = set(self._connections)
        self.hang_watches()
        self.freeze_tunnels()

    def freeze_tunnels(self):
        """Open tunnels go silent, as when a VPN drops."""
        for link in self._links:
            link.frozen = True

    def thaw_tunnels(self):
        """Frozen tunnels pass on what they were sent, as a hop does that was only stuck."""
        for link in self._links:
            link.thawed.set()

    def swallow_spdy(self, status=None, websocket_too=False):
        """Stand behind a proxy that answers such an upgrade itself: with `status`, or never."""
        self._swallowed = dict.fromkeys(["SPDY/3.1", *["websocket"] * websocket_too], status)

    def lose_sandbox(self, name, wording=0, namespace="default"):
        """The runtime loses a pod that is still listed as ready. `wording` picks how it says so."""
        self._lost_sandboxes[self.get("pods", name, namespace)["metadata"]["uid"]] = wording

    def _doom_watches(self, fate):
        for watch in self.watches:
            watch.fate = watch.fate or fate
        self.wake_watchers()

    # Serving

    async def _serve(self, stream):
        if self._tls:
            stream = trio.SSLStream(stream, self._tls, server_side=True, https_compatible=True)
        peer = Peer(stream)
        self._connections.add(scope := trio.CancelScope())
        try:
            with scope:
                while message := await peer.next_request():
                    if scope in self._swallowed_connections:
                        return await _until_hangup(peer)
                    head, body = message
                    headers = {}
                    for name, value in ((n.decode(), v.decode("latin-1")) for n, v in head.headers):
                        headers[name] = f"{headers[name]}, {value}" if name in headers else value
                    method, target = head.method.decode(), head.target.decode()
                    self.requests.append(
                        request := Request(method, target, headers, body, trio.current_time())
                    )
                    try:
                        await self._admit(peer, request)
                        await self._route(peer, request)
                    except Refusal as refusal:
                        await peer.respond(refusal.code, refusal.status, refusal.headers)
        except* (trio.BrokenResourceError, h11.RemoteProtocolError):
            pass  # clients may vanish
        finally:
            self._connections.remove(scope)

    async def _admit(self, peer, request):
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            raise Refusal(401)
        if fault := next((fault for fault in self.faults if fault.applies_to(request)), None):
            fault.times -= 1
            if fault.status is None:
                await _until_hangup(peer)
                raise trio.BrokenResourceError
            headers = [] if fault.retry_after is None else [("Retry-After", str(fault.retry_after))]
            message = fault.message or (_forbidden(request) if fault.status == 403 else None)
            raise Refusal(fault.status, message, headers=headers)

    async def _route(self, peer, request):
        resource = self.resources.get(request.plural)
        if not request.plural:
            await peer.respond(200, rest.discovery(self, request))
        elif request.resource == "pods/portforward":
            await self._port_forward(peer, request)
        elif request.resource in ("pods/proxy", "services/proxy", "nodes/proxy"):
            await proxy(self, peer, request)
        elif not resource or (resource.plural, resource.api_version) != (
            request.resource,
            request.api_version,
        ):
            raise Refusal(404, "the server could not find the requested resource")
        elif request.verb == "watch":
            await self._watch(peer, request)
        elif request.verb == "list":
            await peer.respond(200, rest.listing(self, request, self.page_size))
        elif request.verb == "get":
            await peer.respond(200, rest.find(self, request.plural, request.name, request.namespace))
        else:
            await peer.respond(201 if request.verb == "create" else 200, rest.change(self, request))

    async def _watch(self, peer, request):
        self.watches.append(watch := Watch(request))
        try:
            await peer.send(h11.Response(status_code=200, headers=[("Content-Type", "application/json")]))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._send_events, peer, watch, nursery.cancel_scope)
                await _until_hangup(peer)
                raise trio.BrokenResourceError
            await peer.send(h11.EndOfMessage())
        finally:
            self.watches.remove(watch)

    async def _send_events(self, peer, watch, done):
        request, pending = watch.request, []
        deadline = trio.current_time() + float(request.query.get("timeoutSeconds", math.inf))
        if not (since := int(request.query.get("resourceVersion", 0))):
            pending = [
                {"type": "ADDED", "object": o} for o in self.list(request.plural) if request.selects(o)
            ]
            since = self.version
        elif since < self._oldest_version:
            watch.fate = "expire"
        wants_bookmarks = request.query.get("allowWatchBookmarks") == "true" and self.sends_bookmarks
        bookmark_at = trio.current_time() + BOOKMARK_SECONDS if wants_bookmarks else math.inf
        while not watch.fate and trio.current_time() < deadline:
            pending += rest.events(self, request, since)
            since, changed = self.version, self.changed
            if trio.current_time() >= bookmark_at:
                pending.append({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(since)}}})
                bookmark_at += BOOKMARK_SECONDS
            while pending:
                await peer.send(h11.Data(json.dumps(pending.pop(0)).encode() + b"\n"))
            with trio.move_on_at(min(deadline, bookmark_at)):
                await changed.wait()
        if watch.fate == "expire":
            event = {"type": "ERROR", "object": Refusal(410, f"too old resource version: {since}").status}
            await peer.send(h11.Data(json.dumps(event).encode() + b"\n"))
        if watch.fate != "hang":
            done.cancel()

    async def _port_forward(self, peer, request):
        upgrade = request.headers.get("upgrade")
        if upgrade in self._swallowed:
            if status := self._swallowed[upgrade]:
                return await peer.respond(status, b"<html>no upstream</html>")
            await _until_hangup(peer)
            raise trio.BrokenResourceError
        if not request.query.get("ports", "0").isdigit():
            raise Refusal(400, "strconv.ParseInt: invalid syntax")
        uid = rest.find(self, "pods", request.name, request.namespace)["metadata"]["uid"]
        if uid in self._lost_sandboxes:
            return await peer.respond(500, f'pod not found ("{request.name}_{request.namespace}")'.encode())

        def find_handler(port):
            pod = self.get("pods", request.name, request.namespace)
            if not pod or pod["metadata"]["uid"] != uid or uid in self._lost_sandboxes:
                raise PodGone(self._lost_sandboxes.get(uid, 0))
            return self.handlers.get(uid, {}).get(port)

        self._links.append(link := Link(peer.stream))
        headers = [("Connection", "Upgrade"), ("Upgrade", upgrade)]
        if upgrade == "SPDY/3.1":
            headers.append(("X-Stream-Protocol-Version", PORT_FORWARD))
        elif (protocol := request.headers.get("sec-websocket-protocol")) == f"SPDY/3.1+{PORT_FORWARD}":
            accept = accept_key(request.headers["sec-websocket-key"])
            headers += [("Sec-WebSocket-Protocol", protocol), ("Sec-WebSocket-Accept", accept)]
            link = WebSocketLink(link)
        else:
            raise Refusal(400, "Upgrade request required")
        self.tunnels.append(tunnel := MANNERS[self.manner](link, find_handler, self._pods, self.second))
        await peer.send(h11.InformationalResponse(status_code=101, headers=headers))
        return await tunnel.serve()


async def _until_hangup(peer):
    while await peer.stream.receive_some():
        pass


def _forbidden(request):
    group = request.api_version.rpartition("/")[0]
    subject = ".".join(filter(None, [request.plural, group])) + (f' "{request.name}"' if request.name else "")
    scope = f'in the namespace "{request.namespace}"' if request.namespace else "at the cluster scope"
    return (
        f'{subject} is forbidden: User "scripted" cannot {request.verb} resource "{request.resource}" '
        f'in API group "{group}" {scope}'
    )
