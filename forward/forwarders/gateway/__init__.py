"""One port that takes the target from each request, and lends the user's credentials to nothing else.

`addresses` reads what a client asks for; `policy` and `token` say whether it may, and `ports` has the rules
that apply once the pods are known. `router` and `socks` put those together for their protocol.
"""

from forward.forwarders.gateway.forwarder import GatewayForwarder

__all__ = ["GatewayForwarder"]
