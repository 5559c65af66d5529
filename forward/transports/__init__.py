"""Ways to reach one endpoint: port-forward, the apiserver's /proxy path, and directly.

Port-forward has three parts. A *tunnel* is one SPDY session with a pod's container runtime; a *channel* is
one TCP connection on it; and `portforward` lends warm tunnels to one channel at a time.
"""
