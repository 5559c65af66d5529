"""One test, written with `await`, for all three styles of the library; and a check for what they leave."""

import asyncio
import contextlib
import inspect
import os
import threading
from collections.abc import AsyncIterable, Iterator
from dataclasses import dataclass

import trio

import forward
from tests.support.waiting import wait_until


@dataclass
class Style:
    name: str

    def connect(self, **options):
        if self.name == "sync":
            return _Awaitable(forward.sync.connect(**options))
        return (forward if self.name == "trio" else forward.aio).connect(**options)

    async def in_thread(self, function):
        """Under trio, the library works only while the test's own task does not block."""
        return await trio.to_thread.run_sync(function) if self.name == "trio" else function()

    def run(self, test):
        """Run a coroutine function; as a decorator, at once."""
        if self.name == "trio":
            return trio.run(test)
        return asyncio.run(_leaving_no_task(test)) if self.name == "aio" else _finish(test())


STYLES = [Style("trio"), Style("sync"), Style("aio")]


async def _leaving_no_task(test):
    result = await test()
    assert asyncio.all_tasks() == {asyncio.current_task()}
    return result


def _finish(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("a blocking test awaited something real")


def _blocking(chunks):
    with contextlib.suppress(StopAsyncIteration):
        while True:
            yield _finish(anext(chunks))


class _Awaitable:
    """Gives a blocking object the looks of its async twin."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        value = getattr(self.inner, "close" if name == "aclose" else name)
        if not inspect.ismethod(value) or name == "raise_for_status":
            return value

        def call(*arguments, **options):
            if isinstance(options.get("content"), AsyncIterable):
                options["content"] = _blocking(options["content"])
            return _dress(value(*arguments, **options))

        async def awaited(*arguments, **options):
            return call(*arguments, **options)

        return (
            call if name in ("api", "stream", "watch", "forward_tcp", "forward_http", "expose") else awaited
        )

    async def __aenter__(self):
        return _dress(self.inner.__enter__())

    async def __aexit__(self, *error):
        return self.inner.__exit__(*error)

    def __aiter__(self):
        return self

    async def __anext__(self):
        for item in self.inner:
            return item
        raise StopAsyncIteration


def _dress(value):
    is_live = isinstance(value, Iterator | contextlib.AbstractContextManager)
    return _Awaitable(value) if is_live or type(value).__module__ == "forward.sync" else value


def _descriptors():
    links = set()
    for number in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            links.add((number, os.fstat(int(number)).st_ino))
    return links


@contextlib.contextmanager
def leaving_nothing():
    """No new thread at the block's end. A server in this process gets a moment to close its own sockets."""
    threads, descriptors = set(threading.enumerate()), _descriptors()
    yield
    assert set(threading.enumerate()) <= threads
    wait_until(lambda: _descriptors() <= descriptors, 10, what="the sockets to close")
