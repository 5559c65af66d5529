"""Port-forward, with all the workarounds for the container runtime's faults.

A *tunnel* is one SPDY session with a pod's container runtime, and a *channel* is one TCP connection through a
tunnel. A pod's *pool* keeps open tunnels, and lends each tunnel to one channel at a time. A *receipt* is a
set of answered PINGs, which proves that the runtime has taken our earlier frames. A *verdict* is the
runtime's report on how a connection ended.

Two modules make the decisions, and do no I/O. `state` decides how a channel ends, and `receipts` decides
whether the channel's tunnel may be reused.
"""

from forward.transports.portforward.transport import PortForward

__all__ = ["PortForward"]
