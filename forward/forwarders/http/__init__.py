"""HTTP/1.1, request by request."""

from forward.forwarders.http.forwarder import HttpForwarder

__all__ = ["HttpForwarder"]
