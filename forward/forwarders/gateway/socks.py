"""One SOCKS5 client, from its greeting to the end of its stream."""

import trio

from forward.forwarders.context import Context
from forward.forwarders.gateway.addresses import cluster_host
from forward.forwarders.gateway.policy import Policy
from forward.forwarders.gateway.token import Token
from forward.forwarders.http.failures import Rejection
from forward.forwarders.http.handler import access_log
from forward.http.server import lingering_close
from forward.model.cuts import ClientCut, Cut
from forward.model.errors import ForwardError, printable
from forward.model.target import Target, join_host_port
from forward.net.pump import pump
from forward.net.stream import Stream
from forward.wire.socks import Reply, SocksError, SocksServer, encode_reply

HANDSHAKE_SECONDS = 10

# The SOCKS reply for each `ForwardError.reason`.
_REPLIES = {
    "rejected": Reply.NOT_ALLOWED,
    "not_allowed": Reply.NOT_ALLOWED,
    "refused": Reply.CONNECTION_REFUSED,
    "forbidden": Reply.NOT_ALLOWED,
    "unavailable": Reply.NETWORK_UNREACHABLE,
    "not_found": Reply.HOST_UNREACHABLE,
    "no_endpoint": Reply.HOST_UNREACHABLE,
    "pod_gone": Reply.HOST_UNREACHABLE,
    "timeout": Reply.TIMED_OUT,
}


async def serve_socks(
    client: Stream, context: Context, policy: Policy, token: Token | None, *, log_access: bool
) -> None:
    handshake = SocksServer(token.is_login if token else None)
    try:
        await _shake_hands(client, handshake)
    except SocksError as error:
        context.report(Rejection(f"a SOCKS handshake failed: {error}"))
        return await lingering_close(client, handshake.data_to_send())
    target, reply = None, Reply.GENERAL_FAILURE
    try:
        target = policy.admit(cluster_host(handshake.host, handshake.port, context.spec.domain_of(None)))
        upstream = await context.open_confirmed(target)
        reply = Reply.SUCCEEDED
    except ForwardError as error:
        context.report(error)
        reply = _REPLIES.get(error.reason, reply)
    finally:
        if log_access:
            _log(context, handshake, reply, target)
    if reply is not Reply.SUCCEEDED:
        return await lingering_close(client, encode_reply(reply))
    try:
        client.write(encode_reply(reply))
    except Cut:
        upstream.abort()
        raise
    return await pump(client, upstream)


async def _shake_hands(client: Stream, handshake: SocksServer) -> None:
    with trio.move_on_after(HANDSHAKE_SECONDS):
        while not handshake.done:
            if not (data := await client.receive()):
                raise ClientCut("the client broke off: it left in the middle of a SOCKS handshake")
            handshake.receive_data(data)
            if answer := handshake.data_to_send():
                await client.send_all(answer)
        return client.unread(handshake.trailing_data)
    raise SocksError(f"it did not end within {HANDSHAKE_SECONDS} s")


def _log(context: Context, handshake: SocksServer, reply: Reply, target: Target | None) -> None:
    """Write a line to the access log, with the SOCKS reply code in place of an HTTP status."""
    fields = {
        "forward": context.spec.name,
        "method": "SOCKS",
        "path": printable(join_host_port(handshake.host, handshake.port)),
        "status": int(reply),
        "target": str(target or "-"),
    }
    access_log.info("%(forward)s: %(method)s %(path)s %(status)s %(target)s", fields, extra=fields)
