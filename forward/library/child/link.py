"""The messages between a parent and its child, and the pair of pipes that carries them as pickles."""

import io
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue

from forward.credentials.access import Access
from forward.model.errors import ForwardError
from forward.model.spec import ClusterSpec, ForwardSpec

# Once this many messages are waiting for the other process, optional ones such as log records are dropped.
MAX_BACKLOG = 1000


@dataclass
class Login:
    """To the child: the apiserver's address and the credentials to use from now on."""

    number: int
    access: Access
    """Its `tls` is None, because a TLS context cannot be pickled. The child builds its own."""


@dataclass
class Start:
    """To the child, as the first message: what to serve, and with which credentials."""

    cluster: ClusterSpec
    forward: ForwardSpec
    login: Login
    log_level: int


@dataclass
class Stop:
    """To the child: stop serving. With `deliver`, the child first finishes sending what clients uploaded.

    The child treats the end of its standard input as `Stop(deliver=True)`.
    """

    deliver: bool
    is_exit: bool = False
    """Whether the parent's process is exiting."""


@dataclass
class Verdict:
    """To the parent: whether the apiserver accepted the `Login` with this number.

    The parent sends a refusal back to the child once it has tried to renew the credentials. If no newer
    `Login` came first, the child then knows that the refusal is final.
    """

    number: int
    accepted: bool


class Running:
    """To the parent: the child has started. From now on it enforces its own timeouts."""


@dataclass
class Listening:
    """To the parent: the port works."""

    host: str
    port: int


@dataclass
class LastError:
    """To the child: a request for the port's last error. To the parent: the answer."""

    error: ForwardError | None = None


class Link:
    """One end of the pipes. Each pipe has a thread, so the event loop never waits for the other process."""

    def __init__(self, reader: io.RawIOBase, writer: io.RawIOBase) -> None:
        self._reader, self._writer = io.BufferedReader(reader), io.BufferedWriter(writer)
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self, on_message: Callable[[object], None], on_end: Callable[[], None]) -> None:
        """Start the threads. `on_message` and `on_end` are called in the reading thread."""
        for work in (self._write, lambda: self._read(on_message, on_end)):
            self._threads.append(threading.Thread(target=work, name="forward link", daemon=True))
            self._threads[-1].start()

    def receive(self) -> object:
        """Block until the next message. For use before `start`."""
        return pickle.load(self._reader)

    def send(self, message: object) -> None:
        self._outbox.put(pickle.dumps(message))

    def offer(self, message: object) -> None:
        """Like `send`, but silently drops the message if `MAX_BACKLOG` messages are already queued."""
        if self._outbox.qsize() < MAX_BACKLOG:
            self.send(message)

    def finish(self) -> None:
        """Close our pipe, once what is queued has been written."""
        # None marks the end of the messages. Closing the pipe is not enough on Windows, where a venv's
        # launcher process keeps the pipe open.
        self.send(None)
        self._outbox.put(b"")

    def close(self) -> None:
        """`finish`, and block until the other end has closed its pipe too."""
        self.finish()
        for thread in self._threads:
            thread.join()

    def _write(self) -> None:
        with suppress(OSError), self._writer:  # the reading thread reports that the other end is gone
            while data := self._outbox.get():
                self._writer.write(data)
                self._writer.flush()

    def _read(self, on_message: Callable[[object], None], on_end: Callable[[], None]) -> None:
        try:
            with suppress(OSError, EOFError, pickle.UnpicklingError), self._reader:
                while (message := self.receive()) is not None:
                    on_message(message)
        finally:
            on_end()
