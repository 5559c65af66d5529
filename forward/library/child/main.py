"""The child's program. It serves one port until the parent sends `Stop` or exits."""

import io
import logging
import os
import sys
from contextlib import suppress
from dataclasses import replace

import trio

from forward.calls.lifetime import open_lifetime
from forward.credentials.access import Access
from forward.credentials.cache import Credentials
from forward.engine import open_engine
from forward.library.child.link import LastError, Link, Listening, Login, Running, Start, Stop, Verdict
from forward.library.local_port import LocalPort, serve_here
from forward.model.errors import ForwardError
from forward.model.spec import ClusterSpec


class PushedCredentials(Credentials):
    """The latest credentials that the parent has sent. Using them never waits for the parent."""

    def __init__(self, spec: ClusterSpec, login: Login, link: Link) -> None:
        super().__init__(spec)
        self._link = link
        self._reported: Verdict | None = None
        self.take(login)

    def take(self, login: Login) -> None:
        access, old = login.access, self._result
        if isinstance(old, Access) and old.certificates == access.certificates:
            tls = old.tls  # a new context would close the connections to the apiserver
        else:
            tls = access.certificates.context() if access.certificates else None
        self._login, self._result = login, replace(access, tls=tls)
        self.renews_elsewhere = True

    def give_up(self, verdict: Verdict) -> None:
        """Note that the parent has finished trying to replace a login that the apiserver refused.

        Unless a newer login has arrived, a 401 is from now on reported as final.
        """
        self.renews_elsewhere = verdict.number != self._login.number
        self._reported = None

    async def current(self) -> Access:
        assert isinstance(self._result, Access)
        return self._result

    def accepted(self, access: Access) -> None:
        self.renews_elsewhere = True
        self._report(access, accepted=True)

    def rejected(self, access: Access) -> None:
        self._report(access, accepted=False)

    def _report(self, access: Access, *, accepted: bool) -> None:
        if access is self._result and (verdict := Verdict(self._login.number, accepted)) != self._reported:
            self._reported = verdict
            self._link.send(verdict)


class _ToParent(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        text_only = {"msg": self.format(record), "args": None, "exc_info": None, "exc_text": None}
        self._link.offer(logging.makeLogRecord(vars(record) | text_only))


class Child:
    def __init__(self, start: Start, link: Link) -> None:
        self._start, self._link = start, link
        self._credentials = PushedCredentials(start.cluster, start.login, link)
        self._local: LocalPort | None = None
        self._is_exit = False
        self._stopped, self._scope = trio.Event(), trio.CancelScope()

    async def run(self) -> None:
        token = trio.lowlevel.current_trio_token()

        def pass_on(message: object) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(self._handle, message)

        self._link.start(pass_on, on_end=lambda: pass_on(Stop(deliver=True)))
        self._link.send(Running())
        try:
            with self._scope:
                await self._serve()
        except ForwardError as error:
            self._link.send(error)
        self._handle(LastError())

    async def _serve(self) -> None:
        async with open_engine({None: self._start.cluster}) as engine:
            dialers = (await engine.clusters.acquire(None)).dialers
            dialers.api.credentials = self._credentials
            await dialers.start()  # a temporary relay has one client, so we cannot use the parent's
            async with (
                open_lifetime(dialers, is_only_cluster=True) as lifetime,
                serve_here(engine, lifetime, self._start.forward, lambda: self._is_exit) as self._local,
            ):
                self._link.send(Listening(self._local.host, self._local.port))
                await self._stopped.wait()

    def _handle(self, message: object) -> None:
        match message:
            case Login():
                self._credentials.take(message)
            case Verdict():
                self._credentials.give_up(message)
            case LastError():
                self._link.send(LastError(self._local.last_error if self._local else None))
            case Stop(deliver=True) if self._local:
                self._is_exit |= message.is_exit
                self._stopped.set()
            case Stop():
                self._scope.cancel()


def main() -> None:
    link = Link(io.FileIO(os.dup(0), "r"), io.FileIO(os.dup(1), "w"))
    # Point standard output away from the pipe. Otherwise a stray `print` would corrupt the messages, and
    # descriptor 1 would keep the pipe open after the link has closed its copy.
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        start = link.receive()
    except EOFError:
        sys.exit()  # the parent is gone already
    assert isinstance(start, Start)
    log = logging.getLogger("forward")
    log.setLevel(start.log_level)
    log.addHandler(_ToParent(link))
    trio.run(Child(start, link).run)
    link.close()
