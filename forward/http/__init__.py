"""HTTP/1.1 over any stream: messages, the client and its pool."""
