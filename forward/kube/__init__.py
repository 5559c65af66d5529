"""Requests to the apiserver: calls, discovery, list and watch."""
