"""The scripted apiserver's `/proxy` path."""

import contextlib
import random

import h11
import trio
import trio.testing

from tests.support import rest
from tests.support.exchange import Peer
from tests.support.rest import Refusal

_HOP_BY_HOP = {"connection", "content-length", "transfer-encoding", "expect", "upgrade"}


def _backend(api, request):
    parts = request.name.split(":")
    name, port = parts[-2:] if len(parts) > 1 else (parts[0], "")
    object = rest.find(api, request.plural, name, request.namespace)
    uid = object["metadata"]["uid"]
    if request.plural != "services":
        return uid, int(port) if port else next(iter(api.handlers.get(uid, {})), 80)
    names = [
        p.get("name", "") for p in object["spec"]["ports"] if port in (p.get("name", ""), str(p["port"]))
    ]
    if not names:
        raise Refusal(503, f'no service port {port} found for service "{name}"')
    backends = [
        (endpoint["targetRef"]["uid"], entry["port"])
        for each in api.list("endpointslices")
        if each["metadata"]["namespace"] == request.namespace
        and each["metadata"]["labels"]["kubernetes.io/service-name"] == name
        for entry in each["ports"] or []
        for endpoint in each["endpoints"] or []
        if entry["name"] == names[0] and endpoint["conditions"]["ready"]
    ]
    if not backends:
        raise Refusal(503, f'no endpoints available for service "{name}"')
    return random.choice(backends)


async def proxy(api, peer, request):
    """Plain requests only: no upgrades, no TLS to the pod, and no rewriting but for `Authorization`."""
    uid, port = _backend(api, request)
    if not (handler := api.handlers.get(uid, {}).get(port)):
        cause = f"dial tcp :{port}: connect: connection refused"
        if api.konnectivity:
            cause = f"proxy error from 127.0.0.1:6443 while dialing :{port}, code 502: 502 Bad Gateway"
        raise Refusal(503, f"error trying to reach service: {cause}")
    ours, theirs = trio.testing.lockstep_stream_pair()
    pod = Peer(ours, h11.CLIENT)
    headers = [(n, v) for n, v in request.headers.items() if n not in {"authorization", *_HOP_BY_HOP}]
    head = h11.Request(
        method=request.method,
        target=(request.rest or "/") + request.target.removeprefix(request.path),
        headers=[*headers, ("content-length", str(len(request.body)))],
    )

    async def run_pod():
        async with theirs:
            with contextlib.suppress(ConnectionResetError):
                await handler(theirs)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_pod)
        with contextlib.suppress(h11.RemoteProtocolError, trio.BrokenResourceError):
            await pod.send(head, h11.Data(request.body), h11.EndOfMessage())
            while pod.state.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
                await peer.send(await pod.next_event())
        nursery.cancel_scope.cancel()
    if peer.state.our_state is h11.SEND_RESPONSE:
        raise Refusal(503, "error trying to reach service: EOF")
