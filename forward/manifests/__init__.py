"""Objects made for a cluster, as plain dicts: RBAC, the sidecar container, its injection, the Ingress.

The chart renders the same objects from templates, and tests hold the two together.
"""
