"""The long-running process behind `forward run`: reloads, signals, the admin server, metrics and the table.

This module imports nothing, so that `forward status` can share `rows` without loading a YAML parser.
"""
