"""The relay's protocol, with no I/O and the same for both ends. docs/relay-protocol.md has its format.

A *connection* is one TCP connection to a destination. A *session* is all the connections between one client
and one relay process. A *link* is a byte stream that carries a session. If a link breaks, the session
continues on a new link.
"""
