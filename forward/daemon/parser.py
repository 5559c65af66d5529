"""The child process in which `Source` parses a config file. Both ways it speaks pickle."""

import os
import pickle
import sys
from pathlib import Path

from forward.config.load import parse_config, read_ca
from forward.daemon.source import Contents, digest
from forward.errors import ConfigError
from forward.forwarders.registry import make_forwarder
from forward.spec import Config


def parse(text: str, source: str, folder: Path) -> tuple[Config | ConfigError, Contents]:
    """The config or its first error, and the files that it named."""
    named: Contents = {}

    def note_and_read(path: Path) -> str:
        named.setdefault(path, digest(path))
        return read_ca(path)

    try:
        return parse_config(text, source, folder, make_forwarder, read_ca=note_and_read), named
    except ConfigError as error:
        return ConfigError(str(error)), named


if __name__ == "__main__":
    with open(os.dup(1), "wb") as parent:
        os.dup2(2, 1)  # a plug-in may print
        pickle.dump(parse(*pickle.load(sys.stdin.buffer)), parent)
    os._exit(0)  # nor need its threads be waited for
