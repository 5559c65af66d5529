"""A small text file, whichever editor or shell saved it."""

import codecs
import os

from forward.errors import ConfigError

MAX_BYTES = 1024 * 1024

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def read_text(path: str | os.PathLike[str]) -> str:
    """Read and decode a file of at most 1 MiB. Blocks."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {str(error.strerror).lower()}") from error
    except ValueError:
        raise ConfigError(f"{os.fspath(path)!r} is not a file's name") from None
    return decode_text(data, os.fspath(path))


def decode_text(data: bytes, source: str) -> str:
    """Decode UTF-8, -16 or -32, with or without a byte order mark, and end every line with `\\n`."""
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{source} is larger than the limit of 1 MiB; is it the right file?")
    encoding = _detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise ConfigError(f"{source}:{line}: this is not Unicode text; save the file as UTF-8") from None
    if "\0" in text:
        raise ConfigError(f"{source} holds binary data, not text; is it the right file?")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # With no mark, the zero bytes around the first character tell, as in the YAML standard.
    match tuple(data[:4]):
        case (0, 0, _, _):
            return "utf-32-be"
        case (_, _, 0, 0):
            return "utf-32-le"
        case (0, _, *_):
            return "utf-16-be"
        case (_, 0, *_):
            return "utf-16-le"
    return "utf-8"
