"""Checksummed HTTP requests, each of which is served, fails loudly, or is silently wrong."""

import hashlib
import http.client
import random

from tests.support.cluster import unique

SERVED, LOUD, WRONG = "served", "failed loudly", "wrong or cut without an error"
SIZES = [100, 10_000, 300_000, 2_000_000]


class Client:
    """One keep-alive client. Calling it makes a request, and returns the verdict."""

    def __init__(self, port, framings, seed):
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=90)
        self._framings, self._random = framings, random.Random(seed)
        self.failures = 0

    def __call__(self):
        ask = self._random.choice([self._download, self._upload])
        try:
            verdict = ask(self._random.choice(SIZES))
        except (ConnectionError, http.client.HTTPException):  # a hang is not loud, so a timeout is not here
            self.close()
            verdict = LOUD
        self.failures += verdict != SERVED
        return verdict

    def close(self):
        self._connection.close()

    def _download(self, size):
        framing, seed = self._random.choice(self._framings), self._random.randrange(1000)
        # The pauses keep bodies in flight when something is killed.
        response, body = self._exchange("GET", f"/bytes/{size}?framing={framing}&seed={seed}&pause=0.01")
        begins_right = body[:64] == random.Random(seed).randbytes(64)
        whole = len(body) == size and hashlib.sha256(body).hexdigest() == response.headers["X-Sha256"]
        return _verdict(response, begins_right and whole)

    def _upload(self, size):
        data, path = self._random.randbytes(size), f"/{unique('upload')}"
        response, body = self._exchange("POST", path, data)
        return _verdict(response, path.encode() in body and hashlib.sha256(data).hexdigest().encode() in body)

    def _exchange(self, *request):
        self._connection.request(*request)
        response = self._connection.getresponse()
        return response, response.read()


def _verdict(response, is_right):
    if response.status >= 500 and "Proxy-Status" in response.headers:
        return LOUD
    return SERVED if response.status == 200 and is_right else WRONG
