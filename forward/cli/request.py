"""`forward request`: one HTTP request, with no local port."""

import codecs
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import click

from forward import sync
from forward.calls.call import prepare
from forward.calls.lifetime import DEFAULT_TIMEOUT
from forward.cli import options
from forward.cli.arguments import KubectlCommand
from forward.cli.backend import backend_options, backend_settings
from forward.cli.interrupts import interrupt_on_stop_signals
from forward.model.errors import ConfigError, printable
from forward.model.spec import ClusterSpec
from forward.model.target import Target
from forward.net.sockets import describe

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n\r"}


@click.command(cls=KubectlCommand)
@options.target_argument
@click.argument("remote", required=False)
@click.argument("path", required=False, metavar="PATH")
@click.option("-X", "--request", "method", metavar="METHOD", help="Default: GET, or POST with -d.")
@click.option("-H", "--header", "headers", metavar="'NAME: VALUE'", multiple=True, help="May be repeated.")
@click.option("-d", "--data", metavar="TEXT|@FILE|@-", help="The body; @- is standard input.")
@click.option("-i", "--include", is_flag=True, help="Print the status and the headers too.")
@options.duration_option(
    "--timeout",
    DEFAULT_TIMEOUT,
    "The longest wait: for a ready pod, for the answer, for more of it. 0 is no limit.",
)
@click.option(
    "--body-timeout",
    type=options.Duration(),
    help="In place of --timeout once the answer has begun. 0 is no limit, for following a log.",
)
@options.selector_option
@options.pod_options
@backend_options
@options.transport_option()
@options.cluster_options
def request(cluster: ClusterSpec, path: str | None, data: str | None, **flags: Any) -> None:
    """Send one HTTP request and print the answer's body. A status of 400 or more exits 1.

    \b
    Examples:
      forward request svc/web 80 /healthz
      forward request service -l role=api http /orders -d '{"item": 7}'
      forward request node/worker-1 10250 /metrics --scheme https
    """
    if path is None:
        if not (flags["remote"] or "").startswith("/"):
            raise click.UsageError("Missing argument 'PATH', which starts with /.")
        flags["remote"], path = None, flags["remote"]
    with interrupt_on_stop_signals(), ExitStack() as stack:
        headers = [_parse_header(text) for text in flags["headers"]]
        content, implied = _open_body(data, stack)
        given = {name.lower() for name, _ in headers}
        headers += [(name, value) for name, value in implied.items() if name.lower() not in given]
        method = flags["method"] or ("GET" if data is None else "POST")
        target = _parse_target(cluster, flags)
        limits = {key: flags[key] or None for key in ("timeout", "body_timeout") if flags[key] is not None}
        call = prepare(method, target, path, content, headers=headers, **limits)
        connected = stack.enter_context(sync.open_cluster(cluster))
        response = stack.enter_context(sync.stream_call(connected, call, content))
        if flags["include"]:
            _print([_format_head(response)])
        _print(response)
        response.raise_for_status()


def _parse_target(cluster: ClusterSpec, flags: dict[str, Any]) -> Target:
    if "://" in flags["target"]:
        if flags["remote"] is not None and not flags["remote"].isdigit():
            raise ConfigError(f"a URL's port is a number, not {flags['remote']!r}")
        settings = backend_settings(flags)
        url = Target.url(flags["target"], tls=settings["tls"], token_file=settings["token_file"])
        return replace(url, port=flags["remote"] or url.port, transport=flags["transport"])
    return Target.parse(
        flags["target"],
        selector=flags["selector"],
        namespace=options.target_namespace(cluster, flags),
        port=flags["remote"],
        transport=flags["transport"],
        **options.pod_settings(flags),
        **backend_settings(flags),
    )


def _parse_header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise ConfigError("write a header as 'Name: value'")
    return name.strip(), value


def _open_body(data: str | None, stack: ExitStack) -> tuple[sync.Content, dict[str, str]]:
    """Return the request body that `-d` names, and the `Content-Type` and `Content-Length` that it implies.

    A file is opened on `stack`. Raises `ConfigError` if the file cannot be opened.
    """
    if data is None:
        return None, {}
    is_json = data.lower().endswith(".json") if data.startswith("@") else data.lstrip().startswith(("{", "["))
    implied = {"Content-Type": "application/json"} if is_json else {}
    if not data.startswith("@"):
        return data, implied
    if data == "@-":
        return sys.stdin.buffer, implied
    try:
        file = stack.enter_context(open(os.path.expanduser(data[1:]), "rb"))  # noqa: SIM115
    except OSError as error:
        raise ConfigError(f"cannot read {data[1:]!r}: {describe(error)}") from None
    status = os.fstat(file.fileno())
    # Files under /proc report a size of 0 but have content.
    if stat.S_ISREG(status.st_mode) and status.st_size:
        implied["Content-Length"] = str(status.st_size)
    return file, implied


def _format_head(response: sync.StreamResponse) -> bytes:
    lines = [f"HTTP/1.1 {response.status} {printable(response.reason)}"]
    lines += [f"{name.decode()}: {printable(value, len(value) * 4)}" for name, value in response.headers.raw]
    return "\n".join([*lines, "", ""]).encode()


def _print(chunks: Iterable[bytes]) -> None:
    for chunk in _as_text(chunks) if sys.stdout.isatty() else chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def _as_text(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Escape the control characters in a body, which a terminal would otherwise act on."""
    for text in codecs.iterdecode(chunks, "utf-8", "backslashreplace"):
        yield text.translate(_CONTROLS).encode()
