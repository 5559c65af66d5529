"""The relay's protocol, with no I/O and the same for both ends. docs/relay-protocol.md gives its bytes.

A *connection* is one TCP connection to a destination. A *session* is all the connections between one client
and one relay process. A *link* is a byte stream that carries a session, which outlives it.
"""
