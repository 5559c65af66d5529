"""Moves a thread to the test cluster's far network, where its clients are as if on another machine.

There, 127.0.0.1 leads to the node's 127.0.0.1. Threads and programs that it starts meanwhile are far too.
"""

import contextlib
import ctypes
import functools
import os

from tests.support.cluster import CLUSTER, run


@functools.cache
def _network(place):
    return os.open(run(CLUSTER, "network", place).strip(), os.O_RDONLY)


def _enter(network):
    if ctypes.CDLL(None, use_errno=True).setns(network, 0):
        raise OSError(ctypes.get_errno(), "cannot change this thread's network")


def move(place):
    """`place` is "near" or "far"."""
    _enter(_network(place))


@contextlib.contextmanager
def at(place):
    with open("/proc/thread-self/ns/net") as before:
        move(place)
        try:
            yield
        finally:
            _enter(before.fileno())
