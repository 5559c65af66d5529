"""TCP uploads that get no answer, so that only the pods can say what arrived."""

import hashlib
import json
import os
import socket
import urllib.request

from tests.soak.endings import PATIENCE
from tests.soak.traffic import LOUD
from tests.support import cluster
from tests.support.clients import connect, read_to_end
from tests.support.waiting import wait_until

SENT = "uploaded"


class Uploads:
    """Notes each upload that its client had reason to think delivered, and asks the pods about them."""

    def __init__(self, port):
        self._port, self._key = port, cluster.unique("soak")
        self.digests = []

    def send_and_close(self, size, bytes_per_second):
        connection, digest = self._send(size, bytes_per_second)
        connection.close()
        self.digests.append(digest)

    def send_and_wait(self):
        """A client that half-closes, and so is told if the upload fails. Returns its verdict."""
        try:
            connection, digest = self._send(1_000_000, 2_000_000)
            with connection:
                connection.shutdown(socket.SHUT_WR)
                read_to_end(connection)
        except TimeoutError:
            raise  # a hang is not loud
        except OSError:
            return LOUD
        self.digests.append(digest)
        return SENT

    def count_not_delivered_once(self):
        """Waits for those that are still on their way."""
        try:
            wait_until(lambda: not self._count_wrong(), 90, what="the uploads to arrive")
        except AssertionError:
            return self._count_wrong()
        return 0

    def _send(self, size, bytes_per_second):
        data = os.urandom(size)
        connection = connect(self._port, f"sink {self._key} {bytes_per_second}\n".encode() + data, PATIENCE)
        return connection, hashlib.sha256(data).hexdigest()

    def _count_wrong(self):
        arrived = []
        for pod in cluster.Kubectl().get("pods", "-l", "app=app")["items"]:
            url = f"http://{pod['status']['podIP']}:8000/records/{self._key}"
            with urllib.request.urlopen(url, timeout=PATIENCE) as answer:
                arrived += [record["sha256"] for record in json.load(answer)]
        return sum(arrived.count(digest) != 1 for digest in self.digests)
