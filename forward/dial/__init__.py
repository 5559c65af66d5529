"""From a target to a stream or a response. Nothing else picks, waits or retries.

`Dialers` holds all that one cluster needs, and has a `Dialer` for each target in use. That picks the
transport, by the plan. An `Upstream` is the target as one transport sees it: there a `Balancer` picks the
endpoint, and `Attempts` decides when to wait, to try another or to give up.
"""
