"""The keys of a config file. Validation and the JSON Schema both come from here."""

from typing import Any

from forward.config import fields
from forward.config.sections import Key, Section
from forward.model import dns, secrets, spec

_key: Any = Key  # typed as Any, so that it can be assigned to a field of any type


def _seconds(description: str, default: float) -> Any:
    return _key(description, f"{default:g}s")


class Tls(Section):
    ca_file: fields.Text | None = _key("A PEM file of the authorities to trust. Default: the system's.")
    server_name: fields.Text | None = _key("The name on the backend's certificate.")
    cert_file: fields.Text | None = _key("A PEM file of the client certificate to show.")
    key_file: fields.Text | None = _key("A PEM file of that certificate's key.")
    secret: fields.ObjectName | None = _key(
        "A Secret beside the target, with any of ca.crt, tls.crt and tls.key."
    )
    verify: fields.Flag = _key("Whether to verify the backend.", True)


class Target(Section):
    kind: fields.Kind = _key("service, pod, node or a workload, as kubectl spells it; or host.", "service")
    name: fields.TargetName | None = _key("The object's name, or a host's name or address.")
    selector: fields.Selector | None = _key("The object's own labels, in place of a name.")
    namespace: fields.Namespace | None = _key("Default: the context's, or the pod's own.")
    all_namespaces: fields.Flag = _key("Whether selector is looked for in every namespace.", False)
    port: fields.Port | None = _key("A number or a name. May be left out if the target has just one.")
    balance: fields.Balance = _key("one keeps to one pod; auto obeys the Service's affinity.", "auto")
    include_unready: fields.Flag = _key("Whether pods that run but are not ready count too.", False)
    cluster: fields.Name | None = _key("A name from clusters, or one that clusterSecrets finds.")
    transport: fields.Transport = _key("How to reach it.", "auto")
    scheme: fields.Scheme = _key("What the backend speaks, for HTTP.", "http")
    tls: Tls | None = _key("Verifies an HTTPS backend, and shows it a certificate.")
    token_file: fields.Text | None = _key("A file with a bearer token, for requests with no Authorization.")
    url: fields.Text | None = _key("A server to reach directly, in place of a cluster's object.")


class Route(Section):
    target: Target = _key("Where matching requests go.", ...)
    host: fields.Text | None = _key("The Host to match; *.example.com stands for one more label.")
    path: fields.Text | None = _key("The path prefix to match, on whole segments.")
    strip_prefix: fields.Flag = _key("Removes the path prefix from the request.", False)
    external_url: fields.Text | None = _key("A host and path that an Ingress publishes too.")


class Timeouts(Section):
    connect: fields.Duration = _seconds("To reach a ready endpoint. 0s is never.", spec.Timeouts.connect)
    idle: fields.Duration = _seconds("For a connection with no traffic. 0s is never.", spec.Timeouts.idle)
    half_close: fields.Duration = _seconds(
        "For a silent pod to answer a client that has half-closed.", spec.Timeouts.half_close
    )


class ListenerTls(Section):
    cert_file: fields.Text | None = _key("A PEM file of the certificate to show, and then its chain.")
    key_file: fields.Text | None = _key("A PEM file of that certificate's key.")
    secret: fields.ObjectName | None = _key("In place of both: a Secret with tls.crt and tls.key.")
    client_ca_file: fields.Text | None = _key("A PEM file of authorities. Clients need a certificate by one.")


class Forward(Section):
    name: fields.Name = _key("Names it in logs and metrics.", ...)
    listen: fields.Listen = _key("PORT (on loopback), HOST:PORT or unix:PATH.", ...)
    tls: ListenerTls | None = _key("Makes the listener speak TLS.")
    hostnames: list[fields.Hostname] = _key(
        "Names that lead here. A bare port gets its own address, and a cluster DNS name implies the target.",
        [],
    )
    protocol: fields.Protocol = _key("tcp, http, gateway, or a plug-in's name.", "tcp")
    target: Target | None = _key("Where connections go; for http, the requests that no route takes.")
    routes: list[Route] = _key("For http: by host, then by the longest path.", [])
    required: fields.Flag = _key("Whether /readyz waits for an endpoint.", False)
    max_connections: fields.Count = _key("The most open at once.", spec.ForwardSpec.max_connections)
    timeouts: Timeouts = _key("Time limits.", {})
    options: dict[str, Any] = _key("The protocol's own settings.", {})


class Cluster(Section):
    kubeconfig: fields.Text | None = _key("A path. Default: the user's own kubeconfig.")
    context: fields.Text | None = _key("Default: the kubeconfig's current context.")
    trusted: fields.Flag | None = _key(
        "Whether the kubeconfig may run commands and name files. Default: only the user's own may."
    )
    relay: fields.Namespace | None = _key("The namespace in which its relay runs.")
    cluster_domain: fields.Domain | None = _key(
        "What follows .svc in its DNS names. Default: the top level's."
    )


class ClusterSecrets(Section):
    namespace: fields.NamespaceTemplate | None = _key(
        "{cluster} stands for the cluster's name. Default: the context's, or the pod's own."
    )
    name: fields.NameTemplate = _key("{cluster} stands for the cluster's name.", secrets.ClusterSecret.name)
    key: fields.SecretKey = _key("The key that holds the kubeconfig.", secrets.ClusterSecret.key)


class Admin(Section):
    listen: fields.Listen = _key("PORT (on loopback), HOST:PORT or unix:PATH.", 9091)


class Shutdown(Section):
    delay: fields.Duration = _seconds("To go on accepting after SIGTERM.", spec.Shutdown.delay)
    drain: fields.Duration = _seconds("Then, for open connections to finish.", spec.Shutdown.drain)


class Ingress(Section):
    name: fields.ObjectName = _key("The Ingress's name.", ...)
    service: fields.ObjectName = _key("The Service in front of this process, on the same ports.", ...)
    namespace: fields.Namespace | None = _key("Default: the context's, or the pod's own.")
    class_name: fields.ObjectName | None = _key("The IngressClass.")
    secret_name: fields.ObjectName | None = _key("The TLS Secret for the https hosts.")
    annotations: dict[str, fields.Scalar] = _key("Annotations for the Ingress.", {})


class File(Section):
    version: fields.Version = _key("The format's version.", 1)
    forwards: list[Forward] = _key("The listeners, and what each reaches.", ...)
    clusters: dict[fields.Name, Cluster] = _key("Other clusters, for targets to name.", {})
    cluster_secrets: ClusterSecrets | None = _key(
        "The Secrets that hold the kubeconfigs of clusters that are not listed."
    )
    relay: fields.Namespace | None = _key("The namespace in which the default cluster's relay runs.")
    cluster_domain: fields.Domain = _key("What follows .svc in the clusters' DNS names.", dns.CLUSTER_DOMAIN)
    admin: Admin | None = _key("Serves probes, metrics and status. Off if left out.")
    shutdown: Shutdown = _key("What follows SIGTERM.", {})
    memory_budget: fields.Size = _key(
        "For bytes that wait for slow readers.", f"{spec.MEMORY_BUDGET >> 20}Mi"
    )
    ingress: Ingress | None = _key("Keeps an Ingress for the routes that have an externalUrl.")
