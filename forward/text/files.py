"""Reads text files, with any Unicode encoding and any line ending."""

import json
import os

from forward.model.errors import ConfigError

MAX_BYTES = 1024 * 1024
MAX_KUBECONFIG_BYTES = 64 * MAX_BYTES


def read_text(path: str | os.PathLike[str], limit: int = MAX_BYTES, *, lossy: bool = False) -> str:
    """Read and decode a file of at most `limit` bytes. This blocks.

    Raises `ConfigError` if the file cannot be read, is too large, or is not text.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {str(error.strerror).lower()}") from error
    except ValueError:
        raise ConfigError(f"{os.fspath(path)!r} is not a file's name") from None
    return decode_text(data, os.fspath(path), limit, lossy=lossy)


def decode_text(data: bytes, source: str, limit: int = MAX_BYTES, *, lossy: bool = False) -> str:
    """Decode UTF-8, -16 or -32, with or without a byte order mark, and end every line with `\\n`.

    Raises `ConfigError` if `data` is longer than `limit`, or is not text. With `lossy`, invalid bytes are
    replaced instead. That suits PEM files, where such bytes can only be in comments.
    """
    if len(data) > limit:
        raise ConfigError(
            f"{source} is larger than the limit of {limit >> 20} MiB", cure="is it the right file?"
        )
    try:
        text = data.decode(json.detect_encoding(data), "replace" if lossy else "strict")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ConfigError(
            f"{source}:{line}: this is not Unicode text", cure="save the file as UTF-8"
        ) from None
    if "\0" in text and not lossy:
        raise ConfigError(f"{source} holds binary data, not text", cure="is it the right file?")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
