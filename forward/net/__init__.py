"""trio streams with no Kubernetes in them: sockets, TLS, WebSocket, HTTP/1.1, egress proxies and the pump."""
