"""Makes up for what Wine 8 lacks. Each Python under Wine runs this at its start."""

import sys

sys.modules["_wmi"] = None  # or the module `platform`, which trio imports, would crash Wine with a query

from trio._core import _io_windows  # noqa: E402

# trio asks for the ioctl SIO_BSP_HANDLE_SELECT.
_original = _io_windows._get_underlying_socket
_io_windows._get_underlying_socket = lambda sock, *, which=None: _original(sock)
