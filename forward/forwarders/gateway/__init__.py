"""The gateway: one port, on which each request names its own target.

`addresses` parses that target. `policy` and `token` decide whether the client may reach it, and `ports` has
the rules that apply once the pods are known. `router` combines these for HTTP, and `socks` for SOCKS5.
"""

from forward.forwarders.gateway.forwarder import GatewayForwarder

__all__ = ["GatewayForwarder"]
