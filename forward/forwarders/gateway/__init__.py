"""One port that takes the target from each request, and lends the user's credentials to nothing else.

`addresses` reads what a client asks for; `policy`, `browsers` and `token` say whether it may; `router` and
`socks` put those together for their protocol.
"""

from forward.forwarders.gateway.forwarder import GatewayForwarder

__all__ = ["GatewayForwarder"]
