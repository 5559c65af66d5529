"""The parts of the library that plug-ins do not share: API resources, and the portal.

The portal runs a `Cluster` in a thread for `forward.sync` and `forward.aio`, which add no behaviour.
"""
