"""A validating webhook that runs on your machine, and that the cluster's apiserver calls.

    pip install kopf trustme
    kopf run --standalone --all-namespaces kopf_webhook.py

It refuses a ConfigMap that has the label `example.com/checked=true` and names no `owner`.
"""

import base64
from collections.abc import AsyncIterator
from typing import Any

import kopf
import trustme

import forward

LOCAL_PORT = 9443


async def serve_through_forward(handle: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
    """Runs kopf's own server behind a Service, and tells kopf where the apiserver can find that."""
    async with forward.aio.connect() as cluster, cluster.expose("hook", port=443, to=LOCAL_PORT) as service:
        authority = trustme.CA()
        address = kopf.WebhookClientConfigService(
            namespace=service.namespace, name=service.name, path="", port=service.port
        )
        ca_bundle = base64.b64encode(authority.cert_pem.bytes()).decode()
        with authority.issue_cert(service.host).private_key_and_cert_chain_pem.tempfile() as pem:
            async with kopf.WebhookServer(
                addr="127.0.0.1", port=LOCAL_PORT, certfile=pem, pkeyfile=pem
            ) as server:
                async for _ in server(handle):
                    yield {"service": address, "caBundle": ca_bundle}


@kopf.on.startup()
def configure(settings: kopf.OperatorSettings, **_: Any) -> None:
    settings.admission.server = serve_through_forward
    settings.admission.managed = "hook.example.com"  # kopf keeps the webhook configuration of this name


# The id becomes part of a path, in which the apiserver allows no underscore.
@kopf.on.validate(
    "configmaps", id="check-owner", labels={"example.com/checked": "true"}, operations=["CREATE", "UPDATE"]
)
def check_owner(body: kopf.Body, **_: Any) -> None:
    if not body.get("data", {}).get("owner"):
        raise kopf.AdmissionError("a ConfigMap must name its owner")
