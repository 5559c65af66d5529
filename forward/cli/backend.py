"""The flags that say how to verify an HTTP backend, and what to show it."""

from typing import Any

import click
from click.core import ParameterSource

from forward.cli import options
from forward.model.tls import Tls

_TLS_FIELDS = {
    "backend_ca": "ca_file",
    "backend_name": "server_name",
    "backend_cert": "cert_file",
    "backend_key": "key_file",
    "backend_secret": "secret",
}
_FILE = click.Path(readable=False)  # `Tls` checks the path, and never quotes it in case it is a key

backend_options = options.combine(
    options.scheme_option,
    click.option("--backend-ca", type=_FILE, help="Verify the backend against these authorities (PEM)."),
    click.option(
        "--backend-name", metavar="NAME", help="Verify it for this name. Default: NAME.NAMESPACE.svc."
    ),
    click.option("--backend-cert", type=_FILE, help="Show it this client certificate (PEM)."),
    click.option("--backend-key", type=_FILE, help="That certificate's key (PEM)."),
    click.option(
        "--backend-secret", metavar="NAME", help="A Secret with any of ca.crt, tls.crt and tls.key."
    ),
    click.option("--backend-insecure", is_flag=True, help="Do not verify the backend."),
    click.option("--backend-token-file", type=_FILE, help="Send it this bearer token."),
)


def backend_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """A target's `scheme`, `tls` and `token_file`. A flag about TLS makes https the default."""
    given = {field: flags[flag] for flag, field in _TLS_FIELDS.items() if flags.get(flag) is not None}
    if flags.get("backend_insecure"):
        given["verify"] = False
    is_chosen = click.get_current_context().get_parameter_source("scheme") is ParameterSource.COMMANDLINE
    return {
        "scheme": "https" if given and not is_chosen else flags.get("scheme", "http"),
        "tls": Tls(**given) if given else None,
        "token_file": flags.get("backend_token_file"),
    }
