"""Builds Kubernetes objects as plain dicts: RBAC, the sidecar and its injection, and the Ingress.

The chart renders the same objects from templates, and tests check that the two agree.
"""
