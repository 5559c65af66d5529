"""Exposes local ports as a Service in the cluster, through a temporary relay.

`exposure` starts and stops everything. `service` creates the Service, and `local` joins each connection to
its local port. In the pod, `forward.relay.exposed` accepts the connections.
"""
