"""`forward status`, `wait` and `quit`: clients of a running process's admin server."""

import json
import math
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException

import click

from forward.cli import options
from forward.cli.arguments import KubectlCommand
from forward.daemon.rows import cells, column_widths, notes, size
from forward.model.errors import ForwardError, Timeout, Unavailable, printable
from forward.model.spec import Listen
from forward.net.sockets import describe
from forward.system.sockets import unix_socket

ANSWER_SECONDS = 5
POLL_SECONDS = 0.05
MAX_ANSWER = 64 * 1024 * 1024

# Maps each wildcard address to loopback, so that a user can copy the config's `admin.listen`, such as
# `0.0.0.0:9091`, into `--admin`. Not every system can connect to a wildcard address.
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}

_COMMON = options.combine(
    click.option(
        "--admin",
        type=Listen.parse,
        metavar="ADDRESS",
        default="127.0.0.1:9091",
        show_default=True,
        help="The config's admin.listen: PORT, HOST:PORT or unix:PATH.",
    ),
    options.verbose_option,
)


@click.command(cls=KubectlCommand)
@click.option("-o", "--output", type=options.one_of("text", "json"), default="text", help="Format.")
@_COMMON
def status(output: str, admin: Listen) -> None:
    """Show the forwards of a running `forward run`.

    \b
    Example:
      forward status -o json | jq -r '.forwards[].address'
    """
    try:
        document = json.loads(_ask(admin, "GET", "/status"))
        rows = [
            cells(forward, size(forward["bytes"]["received"]), size(forward["bytes"]["sent"]))
            for forward in document["forwards"]
        ]
        footer = notes(document)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ForwardError(
            f"what answers at {admin} is not forward's admin server", cure="check --admin"
        ) from None
    if output == "json":
        click.echo(json.dumps(document, indent=2))
        return
    widths = column_widths(rows)
    rows.insert(0, {heading: heading for heading in widths})
    lines = ["  ".join(row[key].ljust(width) for key, width in widths.items()).rstrip() for row in rows]
    click.echo("\n".join([*lines, *footer]))


@click.command(cls=KubectlCommand)
@options.duration_option("--timeout", 30, "When to give up. 0s is never.")
@_COMMON
def wait(timeout: float, admin: Listen) -> None:
    """Wait until a `forward run` is ready.

    \b
    Example:
      forward wait --timeout 1m && psql -h localhost
    """
    deadline = time.monotonic() + (timeout or math.inf)
    while True:
        try:
            _ask(admin, "GET", "/readyz", min(max(deadline - time.monotonic(), 1), ANSWER_SECONDS))
            return
        except ForwardError as error:
            if time.monotonic() >= deadline:
                raise Timeout(f"not ready after {timeout:g} s: {error}") from None
        time.sleep(POLL_SECONDS)


@click.command("quit", cls=KubectlCommand)
@_COMMON
def quit_(admin: Listen) -> None:
    """Tell a `forward run` to drain and exit.

    \b
    Example:
      ./migrate; forward quit
    """
    _ask(admin, "POST", "/quit")


def _ask(admin: Listen, method: str, path: str, timeout: float = ANSWER_SECONDS) -> bytes:
    host = _LOOPBACK_FOR.get(admin.hosts[0], admin.hosts[0])
    try:
        with closing(HTTPConnection(host, admin.port, timeout=timeout)) as connection:
            if admin.path:
                connection.sock = unix_socket(admin.path)
                connection.sock.settimeout(timeout)
                connection.sock.connect(admin.path)
            connection.request(method, path)
            response = connection.getresponse()
            body = response.read(MAX_ANSWER)
    except (OSError, UnicodeError, HTTPException) as error:
        raise Unavailable(
            f"no admin server answers at {admin}: {printable(describe(error))}",
            cure="run forward with an admin block in its config, and give its address as --admin",
        ) from error
    if response.status != 200:
        reasons = printable(b"; ".join(body.splitlines()))
        raise ForwardError(f"{path} answers {response.status}: {reasons}")
    return body
