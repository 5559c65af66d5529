"""The relay transport: many connections share one port-forward to a relay pod, and survive its loss.

`carrier` and `stream` do the I/O of a session, and the relay's server uses them too. The terms *session* and
*link* are defined in `forward.wire.relay`.
"""
