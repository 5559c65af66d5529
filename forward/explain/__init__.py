"""Answers "why does this not work?" for one target.

`path` follows the target to its pods, `rights` checks the user's RBAC permissions, and `trials` really
connects. A failure in one step does not stop the others. Each step records its findings in the `Report`, and
`verdict` then sums them up.
"""

from forward.explain.forwards import Finding, explain_forwards
from forward.explain.investigate import explain
from forward.explain.report import Report

__all__ = ["Finding", "Report", "explain", "explain_forwards"]
