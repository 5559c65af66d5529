"""Keeps the developer's own proxies and clusters out of a test."""

PROXY_VARIABLES = [
    spelling
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "ALL_PROXY")
    for spelling in (name, name.lower())
]
CLUSTER_VARIABLES = [
    "KUBECONFIG",
    "KUBERNETES_SERVICE_HOST",
    "KUBERNETES_SERVICE_PORT",
    "POD_NAMESPACE",
    "FORWARD_RELAY",
]


def set_environment(monkeypatch, **variables):
    """Of the variables above, leave only those given."""
    for name in [*PROXY_VARIABLES, *CLUSTER_VARIABLES, "REQUEST_METHOD"]:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
