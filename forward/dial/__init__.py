"""From a target to a stream or a response: picks the endpoint and the transport, waits and retries.

Nothing else does. `Dialers` holds all that one cluster needs, and has a `Dialer` for each target in use.
"""
