"""Streams with no Kubernetes in them: sockets, TLS, WebSocket, egress proxies and the pump."""
