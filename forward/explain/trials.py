"""Tries one transport by really connecting to a few endpoints. Nothing is retried, so no fault is hidden."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import NamedTuple

import trio

from forward.concurrency.nurseries import ungrouped
from forward.dial.backend import Backend
from forward.dial.dialers import Dialers
from forward.explain.certificates import describe_certificate, fetch_certificate
from forward.explain.report import Certificate, Trial
from forward.http.client import ClientResponse
from forward.http.messages import Request
from forward.kube.endpoint import Endpoint
from forward.kube.queries import USER_AGENT
from forward.model.cuts import Cut
from forward.model.errors import ForwardError, Timeout, TlsError, printable
from forward.model.plan import TRANSPORTS
from forward.model.spec import Timeouts
from forward.model.target import Target
from forward.net.stream import Stream, confirmed
from forward.resolve.declared import look_up
from forward.resolve.rules import rule_for
from forward.transports.interface import RequestTransport, StreamTransport, Transport

MAX_ENDPOINTS = 4
# How long to wait for the pod to refuse a connection. Port-forward never reports a success, so silence for
# this long counts as success. To allow for a slow link, the time that the port-forward took to open is added.
REFUSAL_SECONDS = 0.5


@dataclass
class Outcome:
    trial: Trial
    error: ForwardError | None
    certificates: list[Certificate] = field(default_factory=list)


class _Success(NamedTuple):
    detail: str
    lingered: float = 0
    """Seconds spent waiting for a refusal that never came. They are left out of the reported time."""


async def try_transport(dialers: Dialers, target: Target, protocol: str, timeout: float) -> list[Outcome]:
    """Try `target.transport`, which must not be `auto`, and return an outcome for each endpoint tried.

    If no endpoint is found, the list holds the outcome of the lookup instead, so it is never empty.
    """
    endpoints: list[Endpoint] = []
    outcomes: dict[Endpoint, Outcome] = {}

    backend, transport = Backend(target, dialers.secrets), dialers.transport(TRANSPORTS[target.transport])
    request = Request(b"GET", b"/", [(b"Host", backend.host), USER_AGENT])
    own: list[Certificate] = []

    async def find() -> _Success:
        nonlocal request
        if protocol == "http" and backend.credentials:
            request = await backend.authenticate(request, timeout)
            pem = (await backend.credentials.current(timeout)).certificate
            if pem and (certificate := describe_certificate("client", pem)):
                own.append(certificate)
        endpoints.extend((await look_up(dialers.api, target, rule_for(target)))[:MAX_ENDPOINTS])
        return _Success("found")

    async def reach(endpoint: Endpoint) -> None:
        step = partial(_reach, transport, backend, target, endpoint, request if protocol == "http" else None)
        outcome = outcomes[endpoint] = await _timed(target, endpoint, step, timeout)
        has_shaken_hands = backend.context and isinstance(outcome.error, TlsError | Cut | None)
        if has_shaken_hands and isinstance(transport, StreamTransport):
            with trio.move_on_after(timeout):
                if found := await fetch_certificate(transport, endpoint, backend.server_name(endpoint)):
                    outcome.certificates.append(found)

    with closing(backend):
        lookup = await _timed(target, None, find, timeout)
        async with trio.open_nursery() as nursery:
            for endpoint in endpoints:
                nursery.start_soon(reach, endpoint)
    tried = [outcomes[endpoint] for endpoint in endpoints] or [lookup]
    tried[0].certificates[:0] = own
    return tried


async def _timed(
    target: Target, endpoint: Endpoint | None, step: Callable[[], Awaitable[_Success]], timeout: float
) -> Outcome:
    started, failure, lingered = perf_counter(), None, 0.0
    try:
        with trio.move_on_after(timeout) as limit:
            detail, lingered = await step()
        if limit.cancelled_caught:
            raise Timeout(f"{endpoint or 'the apiserver'} did not answer within {timeout:g} s")
    except ForwardError as error:
        failure, detail = error, str(error)
    seconds = round(perf_counter() - started - lingered, 4)
    where, reason = str(endpoint) if endpoint else None, failure.reason if failure else None
    return Outcome(Trial(target.transport, where, failure is None, seconds, detail, reason), failure)


async def _reach(
    transport: Transport, backend: Backend, target: Target, endpoint: Endpoint, request: Request | None
) -> _Success:
    """Send `request` to the endpoint, or only connect if there is no request."""
    started = perf_counter()
    if isinstance(transport, RequestTransport):
        assert request
        return await _answer(partial(transport.send, endpoint, target.scheme, request))
    assert isinstance(transport, StreamTransport)
    if request is None:
        with closing(await confirmed(await transport.open(endpoint, Timeouts()))) as stream:
            return await _listen(stream, REFUSAL_SECONDS + perf_counter() - started)
    connection = await backend.connect(transport, endpoint, request, Timeouts())
    with closing(connection.stream):
        return await _answer(partial(connection.send, request))


async def _listen(stream: Stream, timeout: float) -> _Success:
    """Wait for the app to send data, close or refuse.

    We send nothing, since the app's protocol is unknown.
    """
    with trio.move_on_after(timeout):
        return _Success("connected, and the app " + ("spoke first" if await stream.receive() else "hung up"))
    return _Success("connected", timeout)


async def _answer(send: Callable[[trio.Nursery], Awaitable[ClientResponse]]) -> _Success:
    with ungrouped():
        async with trio.open_nursery() as nursery:
            response = await send(nursery)
            response.close()
    return _Success(f"GET / answered {response.status} {printable(response.reason, 60)}".rstrip())
