"""Prepares a config for a sidecar: the files for its ConfigMap, and the paths that volumes must provide."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from forward.config.load import parse_config, read_ca
from forward.forwarders.registry import is_built_in, make_forwarder, needs_of
from forward.manifests.container import ADMIN_PORT, CONFIG
from forward.model.config import Config
from forward.model.errors import ConfigError
from forward.model.spec import ForwardSpec
from forward.text.files import read_text
from forward.text.tree import Node
from forward.text.yaml import load_config_tree

_MOVE_ADMIN = 'move that with admin: {listen: "0.0.0.0:PORT"}'
_MOVE_FORWARD = "listen on another"
_MOVE_APP = "give the app another port, or bind it to the pod's address and drop that containerPort"


@dataclass(frozen=True)
class Bundle:
    config: Config
    admin_port: int
    ports: dict[int, str]
    """Maps each fixed TCP port of the sidecar to the advice to give if the app uses the same port."""
    files: dict[str, str]
    """The text of the config and of its CA files, keyed by their paths relative to the config's folder."""
    outside_paths: tuple[Path, ...]
    """The files and Unix sockets that are not in the ConfigMap, so that other volumes must provide them."""


def load_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Read a config file for use in a pod. This blocks.

    An absolute path in the config refers to a file in the pod, so that file is not read here. Raises
    `ConfigError` if the config is invalid or cannot work in a pod.
    """
    source, text = os.fspath(path), read_text(path)
    files: dict[str, str] = {}
    outside: list[Path] = []

    def take_ca(file: Path) -> str:
        file = Path(os.path.normpath(file))
        if not file.is_relative_to(CONFIG.parent):
            outside.append(file)
            return ""
        relative = file.relative_to(CONFIG.parent)
        files[str(relative)] = read_ca(Path(path).parent / relative)
        return files[str(relative)]

    parse = partial(parse_config, needs_of=needs_of, read_ca=take_ca, check_file=outside.append)
    config = parse(text, source, CONFIG.parent, _check)
    for name, cluster in config.clusters.items():
        if not isinstance(cluster.kubeconfig, str):
            raise ConfigError(
                f"{source}: the cluster {name} is a context of your own kubeconfig, which is not in the pod",
                cure=f"set clusters.{name}.kubeconfig to a file that --secret mounts, or, if it is the pod's"
                f" own cluster, delete clusters.{name} and each target's `cluster: {name}`",
            )
        outside.append(Path(cluster.kubeconfig))
    document = load_config_tree(text, source)
    if not document.value.get("admin"):
        text = _with_admin(text, document, source, config)
        config = parse(text, f"{source} (with admin added)", CONFIG.parent)
    if not (config.admin and config.admin.port and {"0.0.0.0", "::"} & {*config.admin.hosts}):
        raise ConfigError(
            f"{source}: the kubelet probes the pod's own address; "
            f'set admin.listen to "0.0.0.0:{ADMIN_PORT}", or leave admin out'
        )
    for forward in config.forwards:
        if config.ingress and forward.listen.is_local and any(each.external_url for each in forward.routes):
            raise ConfigError(
                f"{source}: an Ingress cannot reach the forward {forward.name} on the pod's loopback; "
                f'listen on "0.0.0.0:{forward.listen.port}"'
            )
        if forward.listen.path:
            outside.append(forward.folder / forward.listen.path)
    for file in outside:
        if file.is_relative_to(CONFIG.parent):
            raise ConfigError(
                f"{source}: only CA files go into the ConfigMap, so {file.relative_to(CONFIG.parent)} "
                f"needs an absolute path outside {CONFIG.parent}, in a Secret or a volume of the pod"
            )
    return Bundle(
        config,
        config.admin.port,
        _ports(config, config.admin.port),
        {CONFIG.name: text, **files},
        tuple(outside),
    )


def _check(forward: ForwardSpec) -> None:
    """Check the forward's options by building its forwarder.

    Plug-ins are skipped, and so is a forwarder that reads files, because those files exist only in the pod.
    """
    if is_built_in(forward.protocol) and not needs_of(forward).files:
        make_forwarder(forward)


def _ports(config: Config, admin_port: int) -> dict[int, str]:
    ports = {
        each.listen.port: f"as the forward {each.name} does; {_MOVE_APP if each.hostnames else _MOVE_FORWARD}"
        for each in config.forwards
        if each.listen.port
    }
    return ports | {admin_port: f"as the sidecar's admin server does; {_MOVE_ADMIN}"}


def _with_admin(text: str, document: Node, source: str, config: Config) -> str:
    """Return `text` with an `admin.listen` added for the kubelet's probes, and otherwise unchanged.

    Raises `ConfigError` if a forward already uses the admin server's default port.
    """
    for forward in config.forwards:
        if forward.listen.port == ADMIN_PORT:
            raise ConfigError(
                f"{source}: forward {forward.name}: port {ADMIN_PORT} is taken by admin.listen, which the"
                " sidecar's probes need and which has that port by default",
                cure=_MOVE_ADMIN,
            )
    address = f"0.0.0.0:{ADMIN_PORT}"
    if empty := (document.entries or {}).get("admin"):
        return f'{text[: empty.node.start].rstrip(" ")} {{"listen": "{address}"}}{text[empty.node.end :]}'
    before, rest = text[: document.start], text[document.start :]
    if rest.startswith("{"):
        return f'{before}{{"admin": {{"listen": "{address}"}}, {rest[1:]}'
    indent = " " * len(before.rpartition("\n")[2])
    return f'{before}admin: {{listen: "{address}"}}\n{indent}{rest}'
