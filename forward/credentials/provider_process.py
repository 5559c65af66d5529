"""The process in which the official client renews a token. Nothing else imports that client."""

import base64
import json
import os
import ssl
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import certifi

from forward.credentials.auth_provider import REQUEST_VARIABLE
from forward.system.files import pem_file

# A JWT that has long expired. We pass it to force a renewal, because the official client renews only an
# expired token, and crashes if there is no token at all.
_EXPIRED = "e30." + base64.urlsafe_b64encode(b'{"exp":1}').decode() + "."


def renew(name: str, config: dict[str, str]) -> dict[str, str]:
    """Return the keys of `config` that a renewal changes."""
    import kubernetes
    from kubernetes.client import Configuration
    from kubernetes.config.kube_config import KubeConfigLoader

    with ExitStack() as stack:
        if name == "oidc":
            config |= {"id-token": _EXPIRED, "client-secret": config.get("client-secret", "")}
            config["idp-certificate-authority"] = ca = _issuer_ca(config, stack)
            # Releases before 28 ignore the CA's path and skip verification, so pass the CA's content too.
            if int(kubernetes.__version__.partition(".")[0]) < 28:
                config["idp-certificate-authority-data"] = base64.b64encode(Path(ca).read_bytes()).decode()
        else:
            config.pop("access-token", None)
        document: dict[str, Any] = {
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": {}}],
            "users": [{"name": "it", "user": {"auth-provider": {"name": name, "config": config}}}],
        }
        KubeConfigLoader(document, "it").load_and_set(
            Configuration()
        )  # this call writes the new token into `config`
    if config.get("id-token") == _EXPIRED:
        raise ValueError("the issuer gave no new token; log in again")
    keys = ("id-token", "refresh-token") if name == "oidc" else ("access-token", "expiry")
    return {key: config[key] for key in keys}


def _issuer_ca(config: dict[str, str], stack: ExitStack) -> str:
    """Return the path of a CA file for the OIDC issuer, falling back on the default CA bundle.

    Without a CA file, the official client would not verify the issuer's certificate at all.
    """
    if data := config.pop("idp-certificate-authority-data", None):
        return stack.enter_context(pem_file(base64.b64decode(data).decode()))
    return config.get("idp-certificate-authority") or ssl.get_default_verify_paths().cafile or certifi.where()


def main() -> None:
    request = json.loads(os.environ.pop(REQUEST_VARIABLE))
    try:
        print(json.dumps(renew(request["name"], request["config"])))
    except Exception as error:
        if isinstance(error, AttributeError) and request["name"] == "gcp":
            sys.exit("it needs cmd-path or the package google-auth; better, use gke-gcloud-auth-plugin")
        sys.exit(f"{type(error).__name__}: {error}")
