"""Turns a target into a stream or a response. All choosing, waiting and retrying happens here.

`Dialers` holds everything that one cluster needs, and has a `Dialer` for each target in use. The `Dialer`
picks a transport. For each transport it has a `TransportDialer`, in which a `Balancer` picks the endpoint and
`Attempts` decides whether to wait, try another endpoint or give up.
"""
