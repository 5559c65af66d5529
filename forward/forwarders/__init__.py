"""What to do with an accepted stream: `tcp`, `http`, `gateway` or a plug-in's protocol.

A forwarder reaches the cluster only through its `Context`.
"""
