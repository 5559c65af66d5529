"""Port-forward.

A *tunnel* is one SPDY session with a pod's container runtime; a *channel* is one TCP connection on it; and
the *pool* lends warm tunnels to one channel at a time.
"""
