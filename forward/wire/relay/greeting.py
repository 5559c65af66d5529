"""The greeting, which is the first message that each end sends on a link. The client sends first."""

import json
import struct
from dataclasses import asdict, dataclass, field

from forward.wire.relay.frames import ProtocolError

# The protocol's version. It is raised only for a change that an older peer cannot ignore. Any other addition
# is a feature, which is used only if both ends list it.
VERSION = 1

_MAGIC = b"forward-relay\n"
_HEADER = struct.Struct(f"!{len(_MAGIC)}sHH")  # the version, and the length of the JSON that follows
_MAX_LENGTH = 4096

# This feature adds the frames AWAIT and RECEIPT, which tell a sender how much its destination has
# acknowledged.
RECEIPTS = "receipts"
# With this feature, an OPEN with a timeout of 0 only asks whether the relay's rules allow the destination.
# The relay does not connect to it.
CHECKS = "checks"
FEATURES = [RECEIPTS, CHECKS]
# With this feature, the relay may open connections to the client. An end lists it only if it has exposed
# ports.
EXPOSE = "expose"
# The most connection IDs in `given_up`, so that a greeting stays within its size limit.
MAX_GIVEN_UP = 256

# Why a relay turns a link down.
UNKNOWN_SESSION, DRAINING, FULL, OTHER_VERSION = "unknown-session", "draining", "full", "other-version"
NOT_OWNER = "not-owner"


class VersionError(ProtocolError):
    def __init__(self, version: int) -> None:
        super().__init__(
            f"it speaks version {version} of the relay's protocol, and this end speaks {VERSION}"
        )


@dataclass(frozen=True, kw_only=True)
class Greeting:
    token: str = field(default="", repr=False)
    """Identifies the session to resume. A client sends none to start a new session.

    Whoever has the token can take the session over, so it is never logged.
    """
    secret: str = field(default="", repr=False)
    """Proves that the client is the one that started this temporary relay, which serves nobody else."""
    received: int = 0
    """How many of the session's bytes have arrived."""
    features: list[str] = field(default_factory=list)
    given_up: list[int] = field(default_factory=list)
    """Connections that the sender opened and has reset, where the RESET may not have arrived."""
    resume_ms: int = 0
    """From the relay: how long it keeps a session that has no link."""
    refusal: str = ""
    """From the relay: why it refuses this link."""

    def encode(self) -> bytes:
        body = json.dumps({key: value for key, value in asdict(self).items() if value}).encode()
        return _HEADER.pack(_MAGIC, VERSION, len(body)) + body


def parse_greeting(data: bytes) -> tuple[Greeting, bytes] | None:
    """Return the greeting and the bytes after it, or None if the greeting is not complete yet.

    Raises `ProtocolError` if `data` is not a valid greeting of our version.
    """
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise ProtocolError("it does not speak the relay's protocol")
    if len(data) < _HEADER.size:
        return None
    _, version, length = _HEADER.unpack_from(data)
    if version != VERSION:
        raise VersionError(version)
    if length > _MAX_LENGTH:
        raise ProtocolError("its greeting is too long")
    if len(data) < (end := _HEADER.size + length):
        return None
    try:
        sent = json.loads(data[_HEADER.size : end])
    except (ValueError, RecursionError):
        sent = None
    if not isinstance(sent, dict):
        raise ProtocolError("its greeting is not a JSON object")
    fields = asdict(Greeting())
    for key in fields.keys() & sent.keys():
        if type(sent[key]) is not type(fields[key]):
            raise ProtocolError(f"the {key} in its greeting has the wrong type")
        fields[key] = sent[key]
    if any(type(number) is not int for number in fields["given_up"]):
        raise ProtocolError("the given_up in its greeting has the wrong type")
    return Greeting(**fields), data[end:]
