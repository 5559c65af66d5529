"""What the servers of one pod share."""

import os
import random
import socket
import threading

POD = socket.gethostname()

records = {}  # what was received, by a key of the test's choice; served at /records/KEY
unready = threading.Event()


class Flag:
    """An event that can be polled together with sockets."""

    def __init__(self):
        self._read, self._write = os.pipe()
        self.is_set = False

    def fileno(self):
        return self._read

    def set(self):
        self.is_set = True
        os.write(self._write, b"!")


stopping = Flag()


def record(key, value):
    records.setdefault(key, []).append(value)
    print("record", key, value)  # the log holds it too, for a test that spans pods


def blocks(size, seed=0):
    """`size` repeatable bytes. The period is prime, so a lost or doubled frame changes the digest."""
    block = random.Random(seed).randbytes(min(size, 65521))
    for start in range(0, size, 65521):
        yield block[: size - start]
