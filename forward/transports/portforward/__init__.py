"""Port-forward. The container runtime's faults end in this folder.

A *tunnel* is one SPDY session with a pod's runtime, and a *channel* is one TCP connection on it. A pod's
*pool* lends warm tunnels to one channel at a time. How a channel ends is the table in `state`.
"""

from forward.transports.portforward.transport import PortForward

__all__ = ["PortForward"]
