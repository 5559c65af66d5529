"""Clients that keep at it while something happens to the cluster."""

import threading
from collections import Counter

from tests.support.waiting import wait_until

# What `kubectl port-forward` needs, and no more: no watch, no EndpointSlices.
KUBECTL_RIGHTS = {"services": "get", "pods": "get list", "pods/portforward": "create"}


class Crowd:
    """Within its `with` block, a thread for each client calls it again and again, and counts its results."""

    def __init__(self, *clients, pause=0.01):
        self.results, self.failures = Counter(), Counter()
        self._pause, self._lock, self._stop = pause, threading.Lock(), threading.Event()
        self._threads = [threading.Thread(target=self._run, args=[each], daemon=True) for each in clients]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def wait_for(self, *results, deadline=30):
        """Wait until each of these has come back once more."""
        before = {result: self.results[result] for result in results}
        wait_until(
            lambda: all(self.results[result] > count for result, count in before.items()),
            deadline,
            what=f"{results} among {self.results} and {self.failures}",
        )

    def _run(self, client):
        while not self._stop.wait(self._pause):
            try:
                tally, key = self.results, client()
            except Exception as error:
                tally, key = self.failures, repr(error)
            with self._lock:
                tally[key] += 1
