"""Answers "why does this not work?" for one target.

`path` follows the target to its pods, `rights` asks what is allowed, and `trials` really connects. A fault
does not stop these steps. Each records what it finds in the `Report`, which `verdict` then sums up.
"""

from forward.explain.forwards import Finding, explain_forwards
from forward.explain.investigate import explain
from forward.explain.report import Report

__all__ = ["Finding", "Report", "explain", "explain_forwards"]
