"""Keeps a target's endpoints current.

*Rules* are plain functions from the cluster's objects to endpoints. They read those through a *view*, which
starts a shared watch for whatever they look at, and a *resolver* runs its rule again on every change.
"""
