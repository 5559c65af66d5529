"""Arguments in, messages out. Each command's module is imported only when it is called."""

from forward.cli.main import main

__all__ = ["main"]
