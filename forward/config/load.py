"""Parses a config file into a `Config`. Every error names the file, the line and the key."""

import os
import re
import ssl
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from forward.config import model
from forward.config.build import Builder
from forward.config.needs import Declaration, meet_needs
from forward.config.place import Place, PlacedError
from forward.model.config import Config
from forward.model.errors import ConfigError
from forward.model.spec import ForwardSpec
from forward.text.files import read_text
from forward.text.mistakes import no_break_space_hint
from forward.text.yaml import load_config_tree

Check = Callable[[ForwardSpec], object]


def read_ca(path: Path) -> str:
    """Return the certificates in a PEM file, without the comments around them.

    Raises `ConfigError` if the file cannot be read, or holds no valid certificate.
    """
    blocks = re.findall(r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----", read_text(path))
    pem = "".join(f"{block}\n" for block in blocks)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError, TypeError):
        raise ConfigError(f"{path} holds no valid certificate", cure="it takes PEM text") from None
    return pem


def check_file(path: Path) -> None:
    """Raise `ConfigError` unless the file is readable. Nothing is read, because that would empty a pipe."""
    if not os.access(path, os.R_OK) or path.is_dir():
        raise ConfigError(f"there is no readable file {path}")


def parse_config(
    text: str,
    source: str,
    folder: Path,
    check: Check | None = None,
    *,
    cluster_domain: str | None = None,
    needs_of: Callable[[ForwardSpec], Declaration] | None = None,
    read_ca: Callable[[Path], str] = read_ca,
    check_file: Callable[[Path], None] = check_file,
) -> Config:
    """Parse a config, and check the files that it names, relative to `folder`. This blocks.

    Raises `ConfigError` for any mistake, and calls the config `source` in the message. `needs_of` and `check`
    are called for each forward. If either raises `ConfigError`, the error's `key` is looked up in that
    forward's settings to find the line to report.
    """
    document = load_config_tree(text, source)
    if isinstance(document.value, dict):
        document.value = {key: item for key, item in document.value.items() if not str(key).startswith("x-")}
    top = Place(source, document.value, document)
    with no_break_space_hint({source: text}):
        file = model.File(top)
        file.cluster_domain = cluster_domain or file.cluster_domain
        config = Builder(file, folder, read_ca, check_file).config(top)
    forwards = []
    for index, forward in enumerate(config.forwards):
        at = top / "forwards" / index
        try:
            if needs_of:
                forward = meet_needs(forward, needs_of(forward), config, at, check_file)
            if check:
                check(forward)
        except PlacedError:
            raise
        except ConfigError as error:
            for step in error.key.split(".", 1) if error.key else ():
                at /= step
            raise at.error(str(error)) from None
        forwards.append(forward)
    return replace(config, forwards=tuple(forwards))
