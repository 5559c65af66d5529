"""Writes log lines to stderr from a thread, so that a full pipe cannot stall the event loop.

While `MAX_QUEUED` lines are waiting to be written, further lines are dropped.
"""

import json
import logging
import queue
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime

from forward.model.errors import printable

MAX_QUEUED = 10_000
FLUSH_SECONDS = 1
# How long the writer thread pauses to collect lines. Without the pause, every line would wake that thread and
# the program that reads the log, which would be a tenth of the cost of a short connection.
GATHER_SECONDS = 0.02

_FIELDS = ("forward", "cluster", "reason", "method", "path", "status", "bytes", "seconds", "target")


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%dT%H:%M:%S")
        line = f"{time} {record.levelname.lower()} {printable(record.getMessage(), 4000)}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{name: getattr(record, name) for name in _FIELDS if hasattr(record, name)},
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(TextFormatter())
        self._lines: queue.Queue[str | threading.Event] = queue.Queue(MAX_QUEUED)
        self._writer = threading.Thread(target=self._write, name="forward log", daemon=True)

    def emit(self, record: logging.LogRecord) -> None:
        if self._writer.ident is None:
            self._writer.start()
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def flush(self) -> None:
        if self._writer.is_alive():
            written = threading.Event()
            with suppress(queue.Full):
                self._lines.put_nowait(written)
                written.wait(FLUSH_SECONDS)

    def _write(self) -> None:
        # Write to the descriptor directly, and not through `sys.stderr`. If this thread blocked on a full
        # pipe while it held the lock of `sys.stderr`, Python could not exit.
        with open(sys.stderr.fileno(), "wb", buffering=0, closefd=False) as stderr:
            while True:
                line = self._lines.get()
                if isinstance(line, threading.Event):
                    line.set()
                else:
                    with suppress(OSError):
                        stderr.write(line.encode(errors="replace") + b"\n")
                    if self._lines.empty():
                        time.sleep(GATHER_SECONDS)


handler = _Handler()
flush = handler.flush


def start() -> None:
    logger = logging.getLogger("forward")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
