"""Starts the child that serves a port, keeps its credentials current, and ends it."""

import io
import logging
import os
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import cast

import trio

from forward.calls.lifetime import Lifetime, ended
from forward.concurrency.nurseries import open_background
from forward.concurrency.threads import in_thread, is_exiting
from forward.credentials.access import Access
from forward.credentials.cache import RECHECK, Credentials
from forward.library.child.link import LastError, Link, Listening, Login, Running, Start, Stop, Verdict
from forward.library.local_port import LocalPort, ServedPort
from forward.model.errors import ForwardError, Unavailable, printable
from forward.model.spec import ForwardSpec
from forward.net.forks import close_in_forks
from forward.system.processes import python_command, without_terminal

log = logging.getLogger("forward")

# START_SECONDS is how long a child may take to report that it is running.
# ANSWER_SECONDS is how long we wait for its reply when we ask for the port's last error.
START_SECONDS, ANSWER_SECONDS = 30, 3
# How long an aborted child may take to exit before it is killed. The child may need this time to delete a
# temporary relay.
END_SECONDS = 15


@asynccontextmanager
async def serve_in_child(lifetime: Lifetime, spec: ForwardSpec) -> AsyncIterator[LocalPort]:
    """Like `serve_here`, but a child process serves the port.

    The child exits when the block ends, the cluster is closed, or this process exits.
    """
    credentials = lifetime.api.credentials
    with lifetime.scope():
        access = await credentials.current()
        child = _Child(await in_thread(_spawn), credentials, spec.name)
    try:
        lifetime.own(child)
        child.start(spec, access)
        async with open_background() as nursery:
            nursery.start_soon(child.push_credentials)
            with lifetime.within(START_SECONDS, "the child process did not start"):
                await child.running.wait()
            with lifetime.scope():
                address = await child.wait_listening()
            try:
                yield ServedPort(address.host, address.port, child.ask_last_error)
            except (Exception, SystemExit):
                await child.deliver()
                raise
            await child.deliver()
            child.check()
    finally:
        with trio.CancelScope(shield=True):
            await child.end()


def _spawn() -> subprocess.Popen[bytes]:
    argv = python_command("forward.library.child.main", "process=True")
    try:
        # Ctrl-C must not reach the child, since the parent may need the port to cancel a query.
        return subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, **without_terminal()
        )
    except OSError as error:
        raise Unavailable(f"cannot start {sys.executable} for process=True: {error.strerror}") from error


class _Child:
    def __init__(self, process: subprocess.Popen[bytes], credentials: Credentials, name: str) -> None:
        self._process, self._credentials, self._name = process, credentials, name
        pipes = cast(io.RawIOBase, process.stdout), cast(io.RawIOBase, process.stdin)
        for pipe in pipes:
            # The child exits when its pipe closes. A fork of this process that kept the pipe open would keep
            # the child alive after we exit.
            close_in_forks(pipe)
        self._link, self._parent = Link(*pipes), os.getpid()
        self._token = trio.lowlevel.current_trio_token()
        self._pushed: tuple[int, Access | None] = 0, None
        self._refused: Verdict | None = None
        self._address: Listening | None = None
        self._error: ForwardError | None = None
        self._is_stopping = self._has_failed = False
        self._settled, self._exited, self._wake = trio.Event(), trio.Event(), trio.Event()
        self.running = trio.Event()
        """Set once the child has reported that it is running, or has exited."""
        self._asking, self._answered = threading.RLock(), threading.Event()

    def start(self, spec: ForwardSpec, access: Access) -> None:
        cluster = replace(self._credentials.spec, kubeconfig=None, configuration=None)
        self._link.start(self._on_message, self._on_end)
        self._link.send(Start(cluster, spec, self._next_login(access), log.getEffectiveLevel()))

    async def wait_listening(self) -> Listening:
        await self._settled.wait()
        if self._address is None:
            raise self._error or ended()
        return self._address

    async def push_credentials(self) -> None:
        """Send new credentials to the child. Check every second, and at once if the child's were refused."""
        while not self._exited.is_set():
            with trio.move_on_after(RECHECK):
                await self._wake.wait()
            self._wake, refused, self._refused = trio.Event(), self._refused, None
            try:
                if not await self._push_if_new() and refused:
                    await trio.sleep(RECHECK)  # `Credentials` waits this long between two renewals
                    await self._push_if_new()
            except ForwardError as error:
                if refused:  # otherwise the child's credentials still work
                    log.warning("%s: %s", self._name, printable(str(error)))
            if refused:
                self._link.send(refused)

    def ask_last_error(self) -> ForwardError | None:
        """Ask the child for the port's last error. This blocks for one round trip.

        If the child sent its errors unasked, a client could see its connection reset before the error had
        reached us. If the child does not reply, this returns the last error that we know of, or None.
        """
        if os.getpid() == self._parent:
            with self._asking:
                self._answered.clear()
                if self._process.returncode is None:
                    self._link.offer(LastError())
                    self._answered.wait(ANSWER_SECONDS)
        return self._error

    async def deliver(self) -> None:
        self._is_stopping = True
        self._link.send(Stop(deliver=True, is_exit=is_exiting()))
        await self._exited.wait()

    def check(self) -> None:
        """If the child stopped serving because of an error, raise that error here."""
        if self._has_failed and self._error:
            raise self._error

    def abort(self) -> None:
        self._is_stopping = True
        self._link.send(Stop(deliver=False))

    async def end(self) -> None:
        self.abort()
        with trio.move_on_after(END_SECONDS if self.running.is_set() else 0):
            await self._exited.wait()
        self._process.kill()
        await self._exited.wait()
        self._link.close()  # its threads have nothing left to do

    async def _push_if_new(self) -> bool:
        if is_new := (access := await self._credentials.current()) != self._pushed[1]:
            self._link.send(self._next_login(access))
        return is_new

    def _next_login(self, access: Access) -> Login:
        self._pushed = self._pushed[0] + 1, access
        return Login(self._pushed[0], replace(access, tls=None))

    def _take_verdict(self, verdict: Verdict) -> None:
        number, access = self._pushed
        if access is None or verdict.number != number:
            return
        if verdict.accepted:
            self._credentials.accepted(access)
        else:
            self._credentials.rejected(access)
            self._refused = verdict
            self._wake.set()

    # These run in the link's thread.

    def _on_message(self, message: object) -> None:
        match message:
            case logging.LogRecord():
                if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                    logger.handle(message)
            case Verdict():
                self._soon(lambda: self._take_verdict(message))
            case Running():
                self._soon(self.running.set)
            case Listening():
                self._address = message
                self._soon(self._settled.set)
            case ForwardError():
                self._error, self._has_failed = message, True
            case LastError():
                self._error = self._error if self._has_failed else message.error
                self._answered.set()

    def _on_end(self) -> None:
        if not (self._is_stopping or self._has_failed):
            self._error = Unavailable("the child process that serves the port has ended")
            log.warning("%s: %s", self._name, self._error)
        self._link.finish()
        self._process.wait()
        self._answered.set()
        for event in (self.running, self._settled, self._exited):
            self._soon(event.set)

    def _soon(self, function: Callable[[], object]) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function)
