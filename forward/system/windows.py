"""The few calls of Windows that the standard library has no wrapper for. Only Windows may import this."""

import ctypes
import msvcrt
import socket
import struct
import sys
from contextlib import ExitStack, suppress
from ctypes import byref, c_size_t, c_ulong, c_void_p

assert sys.platform == "win32"

# We load the DLLs ourselves. `ctypes.windll` is shared by the whole process, so another library could change
# a function's prototype there.
_kernel, _winsock, _bcrypt = (ctypes.WinDLL(name) for name in ("kernel32", "ws2_32", "bcrypt"))

_FIONREAD, _SIO_TCP_INFO = 0x4004667F, 0xD8000027
_TCP_INFO = struct.Struct("=28xI4xI8xQ12xI16x")  # TCP_INFO_v0: BytesInFlight, SndWnd, BytesOut, BytesRetrans
_BCRYPT_BLOCK_PADDING = 1


def unread_bytes(sock: socket.socket) -> int:
    return int.from_bytes(_ask_socket(sock, _FIONREAD, 4), "little")


def unacknowledged_bytes(sock: socket.socket, written: int) -> int:
    """Return how many of the `written` bytes the next hop has yet to acknowledge.

    Windows does not report how much is in its send buffer, so we subtract what it has sent from `written`.
    """
    if not (answer := _ask_socket(sock, _SIO_TCP_INFO, _TCP_INFO.size)):
        return 0
    in_flight, window, sent, sent_again = _TCP_INFO.unpack(answer)
    if window and not in_flight:
        return 0  # the window is open and idle, so nothing is buffered
    return int(in_flight + max(written - sent + sent_again, 0))


def _ask_socket(sock: socket.socket, code: int, size: int) -> bytes:
    """Return the result of a socket ioctl, or `b""` if the socket is closed or Windows lacks that ioctl."""
    handle, version, answer = c_size_t(sock.fileno()), c_ulong(0), ctypes.create_string_buffer(size)
    failed = _winsock.WSAIoctl(
        handle, c_ulong(code), byref(version), 4, answer, size, byref(c_ulong()), None, None
    )
    return b"" if failed else answer.raw


def is_console(descriptor: int) -> bool:
    """Whether the descriptor is a console. `os.isatty` is not enough, since it is also true for NUL."""
    with suppress(OSError):
        return bool(_kernel.GetConsoleMode(c_void_p(msvcrt.get_osfhandle(descriptor)), byref(c_ulong())))
    return False


def is_pipe_readable(descriptor: int) -> bool:
    """Whether a read would return at once, with bytes or with the end."""
    handle, waiting = c_void_p(msvcrt.get_osfhandle(descriptor)), c_ulong()
    return not _kernel.PeekNamedPipe(handle, None, 0, None, byref(waiting), None) or waiting.value > 0


def encrypt_aes_cbc(key: bytes, iv: bytes, data: bytes) -> bytes:
    """Encrypt with AES in CBC mode, which is the system's default, and with PKCS #7 padding."""
    provider, handle, size = c_void_p(), c_void_p(), c_ulong()
    chain, result = ctypes.create_string_buffer(iv), ctypes.create_string_buffer(len(data) + len(iv))
    with ExitStack() as stack:
        _check(_bcrypt.BCryptOpenAlgorithmProvider(byref(provider), "AES", None, 0))
        stack.callback(_bcrypt.BCryptCloseAlgorithmProvider, provider, 0)
        _check(_bcrypt.BCryptGenerateSymmetricKey(provider, byref(handle), None, 0, key, len(key), 0))
        stack.callback(_bcrypt.BCryptDestroyKey, handle)
        buffers = data, len(data), None, chain, len(iv), result, len(result), byref(size)
        _check(_bcrypt.BCryptEncrypt(handle, *buffers, _BCRYPT_BLOCK_PADDING))
    return result.raw[: size.value]


def _check(status: int) -> None:
    if status:
        raise OSError(0, f"Windows cannot encrypt: status {status & 0xFFFFFFFF:#x}")
