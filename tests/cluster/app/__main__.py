"""A pod's servers, for tests to forward to. Standard library only: it runs on Debian's Python.

On SIGTERM it stops accepting, closes idle HTTP connections and lets the others finish.
"""

import contextlib
import os
import resource
import select
import signal
import socket
import ssl
import threading

import pages
import streams
from state import stopping


def https(connection):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("/tls/tls.crt", "/tls/tls.key")
    with context.wrap_socket(connection, server_side=True) as secured:
        pages.serve(secured)


SERVERS = {
    ("", 8000): pages.serve,
    (os.environ["POD_IP"], 8001): pages.serve,
    ("", 8002): lambda connection: pages.serve(connection, idle_timeout=0.2),
    ("", 8443): https,
    ("", 7000): streams.echo,
    ("", 7001): streams.greet,
    ("", 7002): streams.script,
}


def handle(server, connection):
    with connection, contextlib.suppress(OSError):  # tests cut connections on purpose
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server(connection)


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    listeners = {socket.create_server(address, backlog=2048): server for address, server in SERVERS.items()}
    while True:
        readable, _, _ = select.select([*listeners, stopping], [], [])
        if readable == [stopping]:
            break
        for listener in listeners.keys() & readable:
            threading.Thread(target=handle, args=(listeners[listener], listener.accept()[0])).start()
    for listener in listeners:
        listener.close()


if __name__ == "__main__":
    main()
