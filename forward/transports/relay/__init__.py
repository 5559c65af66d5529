"""The relay transport, in which many connections share one port-forward to a relay pod.

The connections survive if that port-forward breaks. `carrier` and `stream` do the I/O of a session, and the
relay's server uses both modules too. The terms *session* and *link* are defined in `forward.wire.relay`.
"""
