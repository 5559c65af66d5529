"""The command line. Each command's module is imported only when that command is called."""

import gc


def main() -> None:
    # Imports make tens of thousands of objects that stay, so collecting among them would only slow the
    # start. A short command keeps this threshold, and `run_server` lowers it for a server.
    gc.set_threshold(200_000)
    from forward.cli.root import run

    run()
