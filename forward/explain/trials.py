"""One real connection by one transport to each of a few endpoints, with no retry to hide a fault."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import NamedTuple

import trio

from forward.dial.dialers import Dialers
from forward.errors import ForwardError, Timeout, printable, ungrouped
from forward.explain.report import Trial
from forward.http.client import ClientResponse, Connection
from forward.http.messages import Request
from forward.kube.endpoint import Endpoint
from forward.net.stream import Stream
from forward.net.tls import client_context, start_tls
from forward.plan import TRANSPORTS
from forward.resolve.declared import look_up
from forward.resolve.rules import rule_for
from forward.spec import Timeouts
from forward.target import Target
from forward.transports.interface import RequestTransport, StreamTransport

MAX_ENDPOINTS = 4
# Port-forward reports a refusal, but never a success. So a silent pod gets this long, and as long again as
# its tunnel took to open, which is several round trips.
REFUSAL_SECONDS = 0.5


@dataclass
class Outcome:
    trial: Trial
    error: ForwardError | None


class _Success(NamedTuple):
    detail: str
    lingered: float = 0
    """Seconds of waiting for a refusal that did not come, which are not the transport's."""


async def try_transport(dialers: Dialers, target: Target, protocol: str, timeout: float) -> list[Outcome]:
    """By `target.transport`, which is not `auto`. There is at least one outcome."""
    endpoints: list[Endpoint] = []
    outcomes: dict[Endpoint, Outcome] = {}

    async def find() -> _Success:
        endpoints.extend((await look_up(dialers.api, target, rule_for(target)))[:MAX_ENDPOINTS])
        return _Success("found")

    async def reach(endpoint: Endpoint) -> None:
        step = partial(_reach, dialers, target, protocol, endpoint)
        outcomes[endpoint] = await _timed(target, endpoint, step, timeout)

    if (lookup := await _timed(target, None, find, timeout)).error:
        return [lookup]
    async with trio.open_nursery() as nursery:
        for endpoint in endpoints:
            nursery.start_soon(reach, endpoint)
    return [outcomes[endpoint] for endpoint in endpoints]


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


async def _reach(dialers: Dialers, target: Target, protocol: str, endpoint: Endpoint) -> _Success:
    started = perf_counter()
    host = (target.name or "localhost").encode()
    request = Request(b"GET", b"/", [(b"Host", host), (b"User-Agent", b"kube-forward")])
    transport = dialers.transport(TRANSPORTS[target.transport])
    if isinstance(transport, RequestTransport):
        return await _answer(partial(transport.send, endpoint, target.scheme, request))
    assert isinstance(transport, StreamTransport)
    stream = await transport.open(endpoint, Timeouts())
    with closing(stream):
        if protocol == "tcp":
            return await _listen(stream, REFUSAL_SECONDS + perf_counter() - started)
        if target.scheme == "https":
            stream = await start_tls(stream, client_context(None, verify=False), host.decode())
        return await _answer(partial(Connection(stream).send, request))


async def _listen(stream: Stream, patience: float) -> _Success:
    """Sends nothing, since the app's protocol is unknown."""
    with trio.move_on_after(patience):
        return _Success("connected, and the app " + ("spoke first" if await stream.receive() else "hung up"))
    return _Success("connected", patience)


async def _answer(send: Callable[[trio.Nursery], Awaitable[ClientResponse]]) -> _Success:
    with ungrouped():
        async with trio.open_nursery() as nursery:
            response = await send(nursery)
            response.close()
    return _Success(f"GET / answered {response.status} {printable(response.reason, 60)}".rstrip())
