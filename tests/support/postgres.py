"""A PostgreSQL that is no pod, as a managed database is: it listens on the node's address."""

import contextlib
import shutil
import signal
import tempfile
from pathlib import Path

from tests.support.clients import free_port
from tests.support.cluster import NODE_IP, CommandFailed, run
from tests.support.process import Process
from tests.support.waiting import wait_until

_NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")


def program(name):
    return max(Path("/usr/lib/postgresql").glob("*/bin")) / name


def address(port, host="127.0.0.1"):
    return f"host={host} port={port} user=postgres dbname=postgres sslmode=disable"


def psql(port, text, host="127.0.0.1"):
    return run(program("psql"), "-XqtA", "--command", text, address(port, host)).strip()


@contextlib.contextmanager
def node_postgres():
    """Yields its port."""
    with tempfile.TemporaryDirectory(prefix="forward-test-") as folder:
        shutil.chown(folder, 65534)
        data, port = Path(folder, "data"), free_port()
        run(*_NOBODY, program("initdb"), "--auth=trust", "-U", "postgres", "--no-sync", data, cwd=folder)
        (data / "pg_hba.conf").write_text("host all all all trust\n")
        options = ("-D", data, "-k", folder, "-h", NODE_IP, "-p", port, "-c", "fsync=off")
        with Process(*_NOBODY, program("postgres"), *options, cwd=folder) as server:
            wait_until(lambda: psql(port, "select 1", NODE_IP), ignore=CommandFailed, what="PostgreSQL")
            try:
                yield port
            finally:
                server.signal(signal.SIGQUIT)  # its children are in groups of their own, and it ends them
                server.wait()
