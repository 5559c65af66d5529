"""The flags that say how to verify an HTTP backend, and which certificate or token to send to it."""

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
# The type of the flags that name a file. click must not check the path, because its error would print the
# value, and a user may paste a private key there by mistake. `Tls` checks the path without printing it.
_FILE = click.Path(readable=False)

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
    """Return the `scheme`, `tls` and `token_file` arguments for a `Target`.

    If any TLS flag is given and `--scheme` is not, the scheme is https.
    """
    given = {field: flags[flag] for flag, field in _TLS_FIELDS.items() if flags.get(flag) is not None}
    if flags.get("backend_insecure"):
        given["verify"] = False
    is_chosen = click.get_current_context().get_parameter_source("scheme") is ParameterSource.COMMANDLINE
    return {
        "scheme": "https" if given and not is_chosen else flags.get("scheme", "http"),
        "tls": Tls(**given) if given else None,
        "token_file": flags.get("backend_token_file"),
    }
