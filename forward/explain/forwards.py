"""Explains every target in a config, each with its forward's cluster and protocol."""

import os
from dataclasses import dataclass, replace
from functools import partial

import trio

from forward.concurrency.threads import in_thread
from forward.credentials.tenant import kubeconfig_text, read_kubeconfig
from forward.dial.dialers import open_dialers
from forward.explain.investigate import explain, log_in
from forward.explain.report import Report
from forward.forwarders.registry import needs_of
from forward.model.config import Config
from forward.model.errors import ConfigError, ForwardError, NotFound
from forward.model.plan import plan
from forward.model.secrets import ANY_CLUSTER
from forward.model.spec import ClusterSpec, ForwardSpec
from forward.model.target import Target
from forward.model.words import suggestion

# How many targets are examined at once. A config may have hundreds of targets, and each spends most of its
# time waiting to see whether the pod refuses the connection. One at a time would be slow.
AT_ONCE = 4


@dataclass
class Finding:
    """The result for one target or cluster of a forward.

    The fields are the keys of `forward explain -f FILE -o json`.
    """

    forward: str
    cluster: str | None = None
    works: bool | None = None
    """Whether the target or cluster can be reached.

    None means that there was nothing to try, or that this cluster of a gateway is unreachable while another
    of its clusters works.
    """
    why: str = ""
    report: Report | None = None


async def explain_forwards(
    config: Config, default: ClusterSpec, name: str | None, timeout: float
) -> list[Finding]:
    """Examine the forward called `name`, or all forwards if `name` is None.

    Returns the findings in the config's order. Raises `ConfigError` if no forward is called `name`. Any other
    failure becomes a finding.
    """
    findings = []
    relay = None if default.temporary_relay else default.relay or config.relay
    default = replace(default, relay=relay, cluster_domain=config.cluster_domain)
    limiter = trio.CapacityLimiter(AT_ONCE)

    async def examine(finding: Finding, target: Target, protocol: str) -> None:
        try:
            async with limiter:
                cluster = await _cluster_of(target.cluster, config, default)
                report = finding.report = await explain(cluster, target, protocol, timeout)
            finding.works, finding.why = bool(report.choice), report.why
        except ForwardError as error:  # one bad kubeconfig must not hide the other findings
            finding.works, finding.why = False, str(error)

    async def try_login(finding: Finding) -> None:
        try:
            async with limiter:
                found = await log_in(await _cluster_of(finding.cluster, config, default), timeout)
            finding.works, finding.why = True, f"logged in to {found.url}"
        except ForwardError as error:
            finding.why = str(error)
            if not await _is_away(config.clusters.get(str(finding.cluster)), error):
                finding.works = False

    async def try_logins(clusters: list[Finding]) -> None:
        """Try to log in to each cluster that a forward's clients may choose.

        A gateway keeps serving while some of its clusters are unreachable. So an unreachable cluster counts
        as a failure only if no cluster works.
        """
        async with trio.open_nursery() as nursery:
            for finding in clusters:
                nursery.start_soon(try_login, finding)
        if not any(finding.works for finding in clusters):
            for finding in clusters:
                finding.works = False

    forwards = _chosen(config, name)
    async with trio.open_nursery() as nursery:
        for forward in forwards:
            if not forward.targets:
                findings.append(Finding(forward.name, why="it picks its targets as clients come"))
                names = await in_thread(partial(_named_clusters, forward, config))
                findings += (clusters := [Finding(forward.name, cluster) for cluster in names])
                nursery.start_soon(try_logins, clusters)
            for target in forward.targets:
                findings.append(finding := Finding(forward.name, target.cluster))
                if target.kind == "url":
                    finding.why = f"{target} is in no cluster; try it with forward request"
                else:
                    is_http = forward.protocol == "http" or not plan(target, http=False).transports
                    nursery.start_soon(examine, finding, target, "http" if is_http else "tcp")
    return findings


def _named_clusters(forward: ForwardSpec, config: Config) -> list[str]:
    """Return the names of the clusters that the forward's clients may choose. This blocks.

    If clients may choose any cluster (`*`), the clusters that exist only in `clusterSecrets` are left out,
    since the config does not list their names.
    """
    needs = needs_of(forward)
    names = {*filter(None, needs.clusters), *needs.optional_clusters}
    if ANY_CLUSTER in names:
        names.update(config.clusters)
    return sorted(names - {ANY_CLUSTER})


async def _is_away(listed: ClusterSpec | None, error: ForwardError) -> bool:
    """Whether a login failed because the cluster does not answer, or its kubeconfig is not there yet."""
    if error.is_transient or isinstance(error, NotFound):
        return True
    path = listed and listed.kubeconfig
    return isinstance(path, str) and not await in_thread(partial(os.path.exists, path))


async def _cluster_of(name: str | None, config: Config, default: ClusterSpec) -> ClusterSpec:
    if name is None:
        return default
    if name in config.clusters:
        return config.clusters[name].beside(default)
    assert config.cluster_secrets
    secret = config.cluster_secrets.of(name)
    async with open_dialers(default) as home:
        text = kubeconfig_text(secret, await home.secrets.read(secret.namespace, secret.name, secret.key))
    tenant, _ = await in_thread(lambda: read_kubeconfig(secret, text))
    return replace(tenant, cluster_domain=config.cluster_domain)


def _chosen(config: Config, name: str | None) -> list[ForwardSpec]:
    by_name = {forward.name: forward for forward in config.forwards}
    if name is None:
        return list(config.forwards)
    if name not in by_name:
        cure = suggestion(name, by_name, "leave the name out to explain them all")
        raise ConfigError(f"the config has no forward named {name!r}", cure=cure)
    return [by_name[name]]
