"""Many connections on one port-forward to a relay pod, which outlive that port-forward.

`carrier` and `stream` are the I/O of a session, and the relay's server runs on them too.
"""
