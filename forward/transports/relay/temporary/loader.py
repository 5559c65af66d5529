"""The first program in a temporary relay's pod. It receives the relay's code, and runs that code.

The code comes from the *owner*, which is the client that created the pod. This file's text is the container's
command, so it imports only the standard library. Its syntax is old enough for any Python 3 to reach the
version check in `main`.
"""

import hashlib
import importlib
import json
import os
import signal
import socket
import sys
import time
import zlib

SECRET_BYTES = 64
SECRET_SECONDS = 1
# Every pod can write here, even with a read-only root, and the kubelet need not mount a volume first.
FOLDER = "/dev/shm/forward"


def receive_code(
    port: int, size: int, digest: str, secret_digest: str, seconds: float
) -> "tuple[socket.socket, bytes]":
    """Return the owner's connection and the code that the owner has sent.

    A client that lacks the secret, or sends code with another digest, is disconnected. The process exits if
    the code has not come within `seconds`.
    """
    deadline = time.monotonic() + seconds
    with socket.create_server(("127.0.0.1", port)) as listener:
        while True:
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                client = listener.accept()[0]
            except TimeoutError:
                sys.exit("no code has come from the relay's owner")
            try:
                client.settimeout(SECRET_SECONDS)
                with client.makefile("rb") as upload:
                    if hashlib.sha256(upload.read(SECRET_BYTES)).hexdigest() == secret_digest:
                        client.settimeout(seconds)
                        code = upload.read(size)
                        if hashlib.sha256(code).hexdigest() == digest:
                            return client, code
            except OSError:
                pass
            client.close()


def unpack(code: bytes, folder: str) -> None:
    for name, text in json.loads(zlib.decompress(code)).items():
        path = os.path.join(folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("the relay needs Python 3.11 or later, and this image has " + sys.version.split()[0])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # PID 1 ignores SIGTERM without a handler
    settings = json.loads(sys.argv[1])
    owner, code = receive_code(**settings["loader"])
    unpack(code, FOLDER)
    sys.path.insert(0, FOLDER)
    os.environ["TMPDIR"] = FOLDER  # importing trio may run a compiler, to find a library
    importlib.import_module("forward.relay.temporary").main(owner, **settings["relay"])


if __name__ == "__main__":
    main()
