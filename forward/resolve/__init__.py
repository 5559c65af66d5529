"""Keeps a target's endpoints current.

A *rule* is a plain function that computes a target's endpoints from Kubernetes objects, such as Services and
Pods. The rule reads the objects through a *view*. A *resolver* gives it a `MirrorView`, which starts a
shared watch for each query that the rule makes, and runs the rule again whenever a watched object changes.
"""
