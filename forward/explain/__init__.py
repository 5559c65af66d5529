"""Answers "why does this not work?" for one target.

`path` follows the target to its pods, `rights` asks what is allowed, and `trials` really connects. None stops
at the first fault: each notes it in the `Report`, which `verdict` then sums up.
"""

from forward.explain.forwards import Finding, explain_forwards
from forward.explain.investigate import explain
from forward.explain.report import Report

__all__ = ["Finding", "Report", "explain", "explain_forwards"]
