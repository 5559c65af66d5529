"""A Service whose connections arrive at local ports, by a temporary relay.

`exposure` is the life of the whole. `service` creates the Service, and `local` joins each connection to its
local port. In the pod, `forward.relay.exposed` accepts them.
"""
