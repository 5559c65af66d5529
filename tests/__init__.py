"""Tests, and the cluster they run on: see docs/development.md."""
