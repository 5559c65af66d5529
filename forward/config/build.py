"""Builds frozen specs from the validated model, and checks the rules that involve more than one key."""

import os
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from forward.config import model
from forward.config.hostnames import Addresses, implied_by_hostnames
from forward.config.needs import check_cluster
from forward.config.place import Place
from forward.config.routes import build_route
from forward.model import spec
from forward.model.arguments import check_path
from forward.model.config import Config, IngressSpec
from forward.model.names import spellings
from forward.model.plan import TRANSPORTS
from forward.model.secrets import ClusterSecret
from forward.model.target import Target, with_transport
from forward.model.tls import ListenerTls, Tls


class Builder:
    def __init__(
        self,
        file: model.File,
        folder: Path,
        read_ca: Callable[[Path], str],
        check_file: Callable[[Path], None],
    ) -> None:
        self._file = file
        self._folder = folder
        self._read_ca, self._check_file = read_ca, check_file
        self._secrets = ClusterSecret(**vars(file.cluster_secrets)) if file.cluster_secrets else None
        self._addresses = Addresses()
        self._claims: dict[Hashable, Place] = {}

    def config(self, at: Place) -> Config:
        file = self._file
        if self._secrets:
            with (at / "clusterSecrets").blamed():
                self._secrets.check_template()
        return Config(
            admin=self._listen(file.admin.listen, at / "admin" / "listen") if file.admin else None,
            forwards=tuple(self._forward(each, at / "forwards" / i) for i, each in enumerate(file.forwards)),
            clusters={name: self._cluster(cluster) for name, cluster in file.clusters.items()},
            cluster_secrets=self._secrets,
            shutdown=spec.Shutdown(**vars(file.shutdown)),
            memory_budget=file.memory_budget,
            ingress=IngressSpec(**vars(file.ingress)) if file.ingress else None,
            relay=file.relay,
            cluster_domain=file.cluster_domain,
        )

    def _cluster(self, cluster: model.Cluster) -> spec.ClusterSpec:
        is_own = cluster.kubeconfig is None
        return spec.ClusterSpec(
            kubeconfig=None if cluster.kubeconfig is None else str(self._path(cluster.kubeconfig)),
            context=cluster.context,
            trusted=is_own if cluster.trusted is None else cluster.trusted,
            relay=cluster.relay,
            cluster_domain=cluster.cluster_domain or self._file.cluster_domain,
        )

    def _forward(self, forward: model.Forward, at: Place) -> spec.ForwardSpec:
        self._claim(("name", forward.name), at / "name", f"the name {forward.name}")
        domains = self._domains(forward)
        domain = domains.get(forward.target.cluster if forward.target else None, domains[None])
        listen = self._listen(self._addresses.assign(forward, domain, at), at / "listen")
        if forward.routes and forward.protocol == "tcp":
            raise (at / "routes").error("routes need `protocol: http`")
        if forward.protocol == "tcp" and forward.target and forward.target.tls:
            raise (at / "target" / "tls").error(
                "a tcp forward passes bytes as they are, and verifies nothing; use `protocol: http`"
            )
        if forward.protocol == "tcp" and forward.target and forward.target.token_file:
            raise (at / "target" / "tokenFile").error(
                "a tcp forward passes bytes as they are, and adds no token; use `protocol: http`"
            )
        return spec.ForwardSpec(
            forward.name,
            listen=listen,
            tls=self._listener_tls(forward.tls, at / "tls") if forward.tls else None,
            protocol=forward.protocol,
            target=self._own_target(forward, domain, at / "target"),
            routes=tuple(
                self._route(each, forward, at / "routes" / i) for i, each in enumerate(forward.routes)
            ),
            required=forward.required,
            max_connections=forward.max_connections,
            timeouts=spec.Timeouts(**vars(forward.timeouts)),
            options=forward.options,
            folder=self._folder,
            hostnames=tuple(forward.hostnames),
            domains=domains,
        )

    def _domains(self, forward: model.Forward) -> dict[str | None, str]:
        """Return the DNS domains of the default cluster (key None) and of the target's cluster.

        Other clusters are left out, because a reload restarts every forward whose spec has changed. A change
        to an unrelated cluster's domain should not restart this forward.
        """
        own = forward.target.cluster if forward.target else None
        return {None: self._file.cluster_domain} | {
            name: cluster.cluster_domain
            for name, cluster in self._file.clusters.items()
            if cluster.cluster_domain and name == own
        }

    def _own_target(self, forward: model.Forward, domain: str, at: Place) -> Target | None:
        written = forward.target or model.Target(at)
        implied = implied_by_hostnames(forward, written, domain)
        if not (forward.target or implied):
            return None
        target = self._target(written, at, **implied)
        if target.kind == "url" and any(target.name in spellings(name, domain) for name in forward.hostnames):
            raise (at / "url").error(f"{target.name} is in hostnames, so it would lead back to this forward")
        return target

    def _route(self, written: model.Route, forward: model.Forward, at: Place) -> spec.Route:
        route = build_route(written, self._target(written.target, at / "target"), at)
        what = f"the route {route.host or ''}{route.path}"
        self._claim(("route", forward.name, route.host, route.path), at, what)
        if route.external_url and self._file.ingress:
            self._claim(("published", route.host, route.path), at, what)
            if not forward.listen.port:
                raise (at / "externalUrl").error("an Ingress needs the forward to listen on a fixed TCP port")
        return route

    def _target(self, target: model.Target, at: Place, **implied: Any) -> Target:
        if target.tls and target.transport in TRANSPORTS and not TRANSPORTS[target.transport].carries_bytes:
            raise (at / "tls").error("the apiserver's /proxy verifies no backend; drop this or the transport")
        tls = self._tls(target.tls, at / "tls") if target.tls else None
        token_file = self._credential_file(target.token_file, at / "tokenFile")
        if target.url is not None:
            for key in sorted(at.node.keys() - {"url", "tls", "tokenFile", "transport"}):
                if at.node[key] is not None:
                    raise (at / key).error("this does not go with a url, which is reached directly; drop one")
            with (at / "url").blamed():
                return with_transport(
                    Target.url(target.url, tls=tls, token_file=token_file), target.transport
                )
        if target.cluster is not None:
            with (at / "cluster").blamed():
                check_cluster(target.cluster, self._file.clusters, self._secrets)
            if target.transport == "direct" and target.cluster not in self._file.clusters:
                raise (at / "transport").error(
                    "a cluster from clusterSecrets is not trusted to pick an address for us to connect to;"
                    " use another transport, or list the cluster under clusters"
                )
        with at.blamed():
            written = {k: v for k, v in vars(target).items() if k not in ("url", "tls", "token_file")}
            return Target(**written | implied, tls=tls, token_file=token_file)

    def _tls(self, tls: model.Tls, at: Place) -> Tls:
        ca_file = self._ca_file(tls.ca_file, at / "caFile")
        cert_file = self._credential_file(tls.cert_file, at / "certFile")
        key_file = self._credential_file(tls.key_file, at / "keyFile")
        with at.blamed():
            return Tls(
                server_name=tls.server_name,
                ca_file=ca_file,
                cert_file=cert_file,
                key_file=key_file,
                secret=tls.secret,
                verify=tls.verify,
            )

    def _listener_tls(self, tls: model.ListenerTls, at: Place) -> ListenerTls:
        cert_file = self._credential_file(tls.cert_file, at / "certFile")
        key_file = self._credential_file(tls.key_file, at / "keyFile")
        client_ca = self._ca_file(tls.client_ca_file, at / "clientCaFile")
        with at.blamed():
            return ListenerTls(
                cert_file=cert_file, key_file=key_file, secret=tls.secret, client_ca_file=client_ca
            )

    def _ca_file(self, text: str | None, at: Place) -> Path | None:
        if text is None:
            return None
        with at.blamed():
            self._read_ca(self._path(text))  # only to report a bad file early; the forward rereads it
        return self._path(text)

    def _credential_file(self, text: str | None, at: Place) -> Path | None:
        """Check that a credential file is readable, and return its path, or None if `text` is None.

        The content is read only when a forward uses it. So a `Config` holds no secret, and replacing a key
        file restarts no forward.
        """
        if text is None:
            return None
        with at.blamed():
            check_path("this", text)
            self._check_file(self._path(text))
        return self._path(text)

    def _listen(self, listen: spec.Listen, at: Place) -> spec.Listen:
        if listen.path is not None:
            listen = replace(listen, path=str(self._path(listen.path)))
            self._claim(("socket", os.path.normpath(str(listen.path))), at, str(listen))
        for host in _addresses(listen) if listen.port else ():
            # On one port, a wildcard such as 0.0.0.0 conflicts with every other address of its IP version.
            # Check in both directions, since the wildcard may come before or after the other address in the
            # file.
            wildcard = "::" if ":" in host else "0.0.0.0"
            first = self._claims.setdefault(("family", listen.port, wildcard), at)
            conflict = first if host == wildcard else self._claims.get(("address", listen.port, wildcard), at)
            self._refuse_conflict(conflict, at, str(listen))
            self._claim(("address", listen.port, host), at, str(listen))
        return listen

    def _claim(self, key: Hashable, at: Place, what: str) -> None:
        self._refuse_conflict(self._claims.setdefault(key, at), at, what)

    def _refuse_conflict(self, other: Place, at: Place, what: str) -> None:
        if other is not at:
            raise at.error(f"{what} is taken by {other.key} on line {other.line}; change one")

    def _path(self, text: str) -> Path:
        return self._folder / os.path.expanduser(text)


def _addresses(listen: spec.Listen) -> list[str]:
    hosts = [host.lower() for host in listen.hosts]
    return [each for host in hosts for each in (("127.0.0.1", "::1") if host == "localhost" else (host,))]
