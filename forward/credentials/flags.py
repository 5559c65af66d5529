"""kubectl's flags, laid over what a kubeconfig says."""

import os
from dataclasses import replace
from typing import Any

from forward.credentials.entry import Selection
from forward.model.errors import ConfigError
from forward.model.spec import ClusterSpec


def apply_flags(selection: Selection, spec: ClusterSpec) -> Selection:
    """Override the kubeconfig's settings with the flags in `spec`.

    A flag also clears the settings that would conflict with it. For example, `--token` clears `tokenFile`.
    """
    cluster: dict[str, Any] = {}
    if spec.server:
        cluster["server"] = spec.server
    if spec.server or spec.tls_server_name:
        cluster["tls-server-name"] = spec.tls_server_name
    if spec.certificate_authority or spec.insecure_skip_tls_verify:
        cluster |= _file("certificate-authority", spec.certificate_authority)
        cluster["insecure-skip-tls-verify"] = spec.insecure_skip_tls_verify

    user: dict[str, Any] = {}
    if spec.token or spec.username:
        user |= {"token": spec.token, "tokenFile": None, "auth-provider": None}
    if spec.token:
        user |= {"username": None, "password": None}
    if spec.client_certificate:
        user |= _file("client-certificate", spec.client_certificate)
    if spec.client_key:
        user |= _file("client-key", spec.client_key)
    plain = {
        "username": spec.username,
        "password": spec.password,
        "as": spec.as_user,
        "as-uid": spec.as_uid,
        "as-groups": spec.as_groups,
        "as-user-extra": _extras(spec.as_user_extra),
    }
    user |= {key: value for key, value in plain.items() if value}

    return replace(
        selection,
        cluster=selection.cluster.updated(cluster),
        user=selection.user.updated(user),
        namespace=spec.namespace or selection.namespace,
    )


def _extras(pairs: tuple[str, ...]) -> dict[str, list[str]]:
    extras: dict[str, list[str]] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise ConfigError("write --as-user-extra as KEY=VALUE")
        extras.setdefault(key, []).append(value)
    return extras


def _file(key: str, path: str | None) -> dict[str, str | None]:
    return {key: path and os.path.abspath(os.path.expanduser(path)), f"{key}-data": None}
