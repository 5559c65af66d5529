"""Keeps our sockets and pipes out of a forked child, where they would stay open after we close them."""

import os
from contextlib import suppress
from typing import Protocol
from weakref import WeakSet


class _Closable(Protocol):
    def close(self) -> None: ...


_private: WeakSet[_Closable] = WeakSet()
close_in_forks = _private.add


def _close_all() -> None:
    for each in list(_private):
        with suppress(OSError):
            each.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
