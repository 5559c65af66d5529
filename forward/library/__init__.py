"""The parts of the library that plug-ins do not use: API resources, local ports and the portal.

The portal runs a trio `Cluster` in a thread. `forward.sync` and `forward.aio` only pass calls to it.
"""
