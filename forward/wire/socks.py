"""Both sides of a SOCKS5 handshake (RFC 1928 and 1929), for CONNECT only, with no I/O."""

import ipaddress
import sys
from collections.abc import Callable, Generator
from enum import IntEnum

VERSION = 5

_NO_PASSWORD, _PASSWORD, _NO_METHOD = 0, 2, 255
_PASSWORD_VERSION = 1
_CONNECT = 1
_IPV4, _NAME, _IPV6 = 1, 3, 4

# A handshake is written as a generator. It yields the number of bytes that it needs next, and is resumed with
# exactly that many bytes.
_Steps = Generator[int, bytes, None]


class Reply(IntEnum):
    SUCCEEDED = 0
    GENERAL_FAILURE = 1
    NOT_ALLOWED = 2
    NETWORK_UNREACHABLE = 3
    HOST_UNREACHABLE = 4
    CONNECTION_REFUSED = 5
    TIMED_OUT = 6
    COMMAND_NOT_SUPPORTED = 7
    ADDRESS_NOT_SUPPORTED = 8


class SocksError(Exception):
    """The handshake failed. A server still sends `data_to_send()` before it closes."""

    def __init__(self, message: str, reply: Reply | None = None) -> None:
        super().__init__(message)
        self.reply = reply


class SocksAuthError(SocksError):
    """The password is missing or wrong."""


class _Handshake:
    def __init__(self, steps: _Steps) -> None:
        self.done = False
        self.trailing_data = b""
        """Once `done` is set, the bytes that arrived after the handshake. They belong to the connection."""
        self._outgoing = b""
        self._steps = steps
        self._needed = next(steps)

    def receive_data(self, data: bytes) -> None:
        """Take bytes from the peer, in pieces of any size. Raises `SocksError`."""
        self.trailing_data += data
        while not self.done and len(self.trailing_data) >= self._needed:
            field = self.trailing_data[: self._needed]
            self.trailing_data = self.trailing_data[self._needed :]
            try:
                self._needed = self._steps.send(field)
            except StopIteration:
                self.done = True
            except SocksError:
                self._needed = sys.maxsize  # so that later bytes cannot complete a failed handshake
                raise

    def data_to_send(self) -> bytes:
        data, self._outgoing = self._outgoing, b""
        return data


class SocksClient(_Handshake):
    """Asks for a connection to `host`, which the proxy resolves."""

    def __init__(self, host: str, port: int, login: tuple[bytes, bytes] | None = None) -> None:
        super().__init__(self._handshake(_encode_address(host, port), login))

    def _handshake(self, address: bytes, login: tuple[bytes, bytes] | None) -> _Steps:
        methods = bytes([_NO_PASSWORD, _PASSWORD] if login else [_NO_PASSWORD])
        self._outgoing += bytes([VERSION]) + _counted(methods)
        yield from _read_version()
        (method,) = yield 1
        if method not in methods:
            raise SocksAuthError("it takes no user and password" if login else "it needs a user and password")
        if login and method == _PASSWORD:
            self._outgoing += bytes([_PASSWORD_VERSION]) + _counted(login[0]) + _counted(login[1])
            _, status = yield 2
            if status != 0:
                raise SocksAuthError("it rejects the user or password")
        self._outgoing += bytes([VERSION, _CONNECT, 0]) + address
        yield from _read_version()
        code, _ = yield 2
        if code != Reply.SUCCEEDED:
            reply = Reply(code) if code <= max(Reply) else Reply.GENERAL_FAILURE
            raise SocksError(reply.name.lower().replace("_", " "), reply)
        yield from _read_address()


class SocksServer(_Handshake):
    """Reads a client's request. Once `done`, connect to `host` and `port`, then send `encode_reply(...)`.

    With `authenticate`, which is given the user and the password, a client must log in. Without it, a client
    that insists on logging in may do so with any password.
    """

    host = ""
    port = 0

    def __init__(self, authenticate: Callable[[bytes, bytes], bool] | None = None) -> None:
        super().__init__(self._handshake(authenticate))

    def _handshake(self, authenticate: Callable[[bytes, bytes], bool] | None) -> _Steps:
        yield from _read_version()
        offered = yield from _read_counted()
        accepted = [_PASSWORD] if authenticate else [_NO_PASSWORD, _PASSWORD]
        method = next((method for method in accepted if method in offered), _NO_METHOD)
        self._outgoing += bytes([VERSION, method])
        if method == _NO_METHOD:
            raise SocksAuthError("the client offers no way to log in that is accepted")
        if method == _PASSWORD:
            (version,) = yield 1
            user = yield from _read_counted()
            password = yield from _read_counted()
            passed = version == _PASSWORD_VERSION and (not authenticate or authenticate(user, password))
            self._outgoing += bytes([_PASSWORD_VERSION, 0 if passed else 1])
            if not passed:
                raise SocksAuthError("the client's password is wrong")
        try:
            yield from _read_version()
            command, _ = yield 2
            self.host, self.port = yield from _read_address()
            if command != _CONNECT:
                raise SocksError("only CONNECT is supported", Reply.COMMAND_NOT_SUPPORTED)
            if not self.host or not all("!" <= character <= "~" for character in self.host):
                raise SocksError("the host's name is not printable ASCII", Reply.HOST_UNREACHABLE)
        except SocksError as error:
            self._outgoing += encode_reply(error.reply or Reply.GENERAL_FAILURE)
            raise


def encode_reply(reply: Reply) -> bytes:
    """A server's answer to a request."""
    return bytes([VERSION, reply, 0]) + _encode_address("0.0.0.0", 0)


def _counted(data: bytes) -> bytes:
    if len(data) > 255:
        raise SocksError("SOCKS5 takes no name or password over 255 bytes")
    return bytes([len(data)]) + data


def _encode_address(host: str, port: int) -> bytes:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        address = bytes([_NAME]) + _counted(host.encode())
    else:
        address = bytes([_IPV4 if ip.version == 4 else _IPV6]) + ip.packed
    return address + port.to_bytes(2)


def _read_version() -> _Steps:
    if (yield 1) != bytes([VERSION]):
        raise SocksError("it does not speak SOCKS5")


def _read_counted() -> Generator[int, bytes, bytes]:
    (size,) = yield 1
    return (yield size)


def _read_address() -> Generator[int, bytes, tuple[str, int]]:
    (kind,) = yield 1
    if kind == _NAME:
        host = (yield from _read_counted()).decode("latin-1")
    elif kind in (_IPV4, _IPV6):
        host = str(ipaddress.ip_address((yield 4 if kind == _IPV4 else 16)))
    else:
        raise SocksError("the address is of an unknown type", Reply.ADDRESS_NOT_SUPPORTED)
    return host, int.from_bytes((yield 2))
