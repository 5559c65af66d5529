"""Threads, nurseries and retries: what any trio program needs, with no networking in it."""
