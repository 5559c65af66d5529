"""The command line. Each command's module is imported only when that command is called."""

from forward.cli.main import main

__all__ = ["main"]
