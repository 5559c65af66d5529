"""The public function with which a program maintains an Ingress, as `forward run` does."""

from collections.abc import Mapping

from forward.cluster import Cluster, lifetime_of
from forward.config.routes import parse_external_url
from forward.manifests import ingress
from forward.model.arguments import check_text, check_type
from forward.model.config import IngressSpec
from forward.model.errors import ConfigError
from forward.model.spec import ForwardSpec, Listen, Route
from forward.model.target import Target


async def reconcile_ingress(
    cluster: Cluster,
    name: str,
    *,
    service: str,
    urls: Mapping[str, int],
    namespace: str | None = None,
    class_name: str | None = None,
    secret_name: str | None = None,
    annotations: Mapping[str, str] | None = None,
) -> str:
    """Make the Ingress `name` route each URL in `urls` to the port of `service` that the URL maps to.

    If `urls` is empty, the Ingress is deleted. Returns `created`, `updated`, `unchanged`, `deleted` or
    `absent`. Raises `Conflict` rather than overwrite an Ingress that `forward` did not make, or made for
    another Service.
    """
    check_text(
        name=name, service=service, namespace=namespace, class_name=class_name, secret_name=secret_name
    )
    check_type("annotations", annotations, Mapping | None, "a dict")
    spec = IngressSpec(
        name=name,
        service=service,
        namespace=namespace,
        class_name=class_name,
        secret_name=secret_name,
        annotations=annotations or {},
    )
    if not isinstance(cluster, Cluster):
        raise ConfigError("reconcile_ingress runs under trio, and takes the cluster of forward.connect()")
    if not (name and service):
        raise ConfigError("an Ingress needs a name and a service")
    return await ingress.reconcile_ingress(lifetime_of(cluster).api, spec, _as_forwards(urls, service))


def _as_forwards(urls: Mapping[str, int], service: str) -> list[ForwardSpec]:
    if not isinstance(urls, Mapping) or not all(type(p) is int and 0 < p < 65536 for p in urls.values()):
        raise ConfigError('urls maps each URL to a port of the Service: {"https://shop.example.com": 8080}')
    forwards = []
    for url, port in urls.items():
        check_text(urls=url)
        origin, host, path = parse_external_url(url)
        route = Route(target=Target.service(service), host=host, path=path, external_url=origin + path)
        forwards.append(ForwardSpec(url, listen=Listen(port), routes=(route,)))
    return forwards
