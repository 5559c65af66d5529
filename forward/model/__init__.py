"""Frozen values and their checks: targets, specs, the table of transports and the error types. No I/O."""
