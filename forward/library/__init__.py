"""The parts of the library that plug-ins do not use: API resources, local ports and the portal.

The portal is a background thread that runs a trio `Cluster`. `forward.sync` and `forward.aio` only pass calls
to that thread.
"""
