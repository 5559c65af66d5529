"""Port-forward. The container runtime's faults end in this folder.

A *tunnel* is one SPDY session with a pod's runtime, and a *channel* is one TCP connection on it. A pod's
*pool* lends warm tunnels to one channel at a time. Two modules decide, with no I/O: `state` how a channel
ends, and `receipts` whether its tunnel may be reused.
"""

from forward.transports.portforward.transport import PortForward

__all__ = ["PortForward"]
