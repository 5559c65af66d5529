"""Serves a local port from a child process, so that the port works while the parent holds the GIL.

The module `parent` starts and monitors the child, `main` is the child's program, and `link` defines their
messages. The two processes share only the child's standard input and output, so no `fork` is needed.
"""
