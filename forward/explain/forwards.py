"""The explanation of each target of a config's forwards, by its own cluster and protocol."""

from dataclasses import dataclass, replace

import trio

from forward.explain.investigate import explain
from forward.explain.report import Report
from forward.model.errors import ConfigError
from forward.model.plan import plan
from forward.model.spec import ClusterSpec, Config, ForwardSpec
from forward.model.target import Target
from forward.model.words import suggestion

# Most of an explanation's time is the wait for a refusal, and a config may have hundreds of targets.
AT_ONCE = 4


@dataclass
class Finding:
    """The fields are the keys of `forward explain -f FILE -o json`."""

    forward: str
    cluster: str | None = None
    works: bool | None = None
    """None if there was nothing to try."""
    why: str = ""
    report: Report | None = None


async def explain_forwards(
    config: Config, default: ClusterSpec, name: str | None, timeout: float
) -> list[Finding]:
    """In the config's order. Raises only for a name that no forward has."""
    findings = []
    default = replace(default, relay=default.relay or config.relay, cluster_domain=config.cluster_domain)
    limiter = trio.CapacityLimiter(AT_ONCE)

    async def examine(finding: Finding, target: Target, protocol: str) -> None:
        cluster = config.clusters[target.cluster].beside(default) if target.cluster else default
        try:
            async with limiter:
                report = finding.report = await explain(cluster, target, protocol, timeout)
            finding.works, finding.why = bool(report.choice), report.why
        except ConfigError as error:  # one cluster's kubeconfig must not hide the others
            finding.works, finding.why = False, str(error)

    forwards = _chosen(config, name)
    async with trio.open_nursery() as nursery:
        for forward in forwards:
            if not forward.targets:
                findings.append(Finding(forward.name, why="it picks its targets as clients come"))
            for target in forward.targets:
                findings.append(finding := Finding(forward.name, target.cluster))
                if target.kind == "url":
                    finding.why = f"{target} is in no cluster; try it with forward request"
                else:
                    is_http = forward.protocol == "http" or not plan(target, http=False).transports
                    nursery.start_soon(examine, finding, target, "http" if is_http else "tcp")
    return findings


def _chosen(config: Config, name: str | None) -> list[ForwardSpec]:
    by_name = {forward.name: forward for forward in config.forwards}
    if name is None:
        return list(config.forwards)
    if name not in by_name:
        cure = suggestion(name, by_name, "leave the name out to explain them all")
        raise ConfigError(f"the config has no forward named {name!r}; {cure}")
    return [by_name[name]]
