"""Port-forward, with all the workarounds for the container runtime's faults.

A *tunnel* is one SPDY session with a pod's runtime, and a *channel* is one TCP connection on it. A pod's
*pool* keeps open tunnels, and gives each to one channel at a time. A *receipt* is the proof that the runtime
has taken our frames, and a *verdict* is its report on how a connection ended.

Two modules decide, with no I/O: `state` how a channel ends, and `receipts` whether its tunnel may be reused.
"""

from forward.transports.portforward.transport import PortForward

__all__ = ["PortForward"]
