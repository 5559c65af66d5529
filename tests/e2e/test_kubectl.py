"""kubectl port-forward and forward tcp, given the same argument lists."""

import json
import re
import shlex

import click
import pytest

from forward.cli.root import group
from tests.support import cluster
from tests.support.clients import free_port, greeting
from tests.support.credentials import Plugin

# A word in capitals stands for a pod of `app`, a free port, or a folder. TCP is the place of the subcommand.
LISTS = [
    "TCP -- POD LOCAL:7001",
    "TCP POD -v 6 -- :greet :7001",
    "TCP svc/app LOCAL:greet LOCAL:greet --",
    "TCP -v 10 pods/POD 0:07001",
    "TCP deployment.v1.apps/app :greet -v 10 --v 99 --vmodule=a=1 --log-flush-frequency 1s",
    "TCP Services.v1./app :7001 --pod_running_timeout=1us --request-timeout 1m --cache-dir=FOLDER",
    "TCP deploy.app/app :7001 --profile none --profile-output=FOLDER/p --kuberc /dev/null",
    "TCP --address=localhost,127.0.0.1 --address ::1 po/POD LOCAL:7001 --help=false",
    "TCP --address 127.0.0.1,127.0.0.2 POD LOCAL:7001 --context= --namespace= --kubeconfig=",
    "TCP --address 0.0.0.0,localhost svc/app LOCAL:+7001 --pod-running-timeout=+5s",
    "-n default --context=local -v 10 --match-server-version TCP svc/app :greet",
    "-ndefault --address 127.0.0.1 --as admin --as-group system:masters TCP svc/app :greet -n=default",
    "TCP POD :7001 --insecure-skip-tls-verify --insecure-skip-tls-verify=0 --disable-compression=T",
]


def announced(process, local):
    """Each line's address and remote port, and whether the local port is the one that was asked for."""
    lines = re.findall(r"^Forwarding from (\S+):(\d+) -> (\d+)$", process.stdout, re.M)
    return sorted((host, port == local, remote) for host, port, remote in lines)


@pytest.mark.parametrize("line", LISTS)
def test_both_take_the_list_and_reach_the_same_pod(line, forward, spawn, kubectl, tmp_path):
    local = str(free_port())
    for word, value in {"POD": min(kubectl.pods("app=app")), "LOCAL": local, "FOLDER": tmp_path}.items():
        line = line.replace(word, str(value))
    count = max(len(re.findall(r" 0?:\w", line)), 1)

    ours = forward.start(*shlex.split(line.replace("TCP", "tcp")), env={"KUBERC": None})
    pods = [greeting(port) for port in ours.wait_for_ports(count).ports]
    ours.stop()

    theirs = spawn("kubectl", *shlex.split(line.replace("TCP", "port-forward")), env={"KUBERC": None})
    theirs.wait_for(lambda: announced(theirs, local) == announced(ours, local), "the same lines")
    assert [greeting(port) for port in theirs.ports] == pods


def test_every_flag_that_kubectl_lists_is_taken():
    listed = cluster.run("kubectl", "options") + cluster.run("kubectl", "port-forward", "--help")
    theirs = set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)=", listed, re.M))
    ours = {flag for param in group.get_command(click.Context(group), "tcp").params for flag in param.opts}
    assert len(theirs) > 25 and theirs - ours == {"--v"}  # which is rewritten to -v


def test_the_kuberc_that_a_flag_names_keeps_a_plugin_from_running(forward, tmp_path):
    plugin, kubeconfig, kuberc = Plugin(tmp_path), tmp_path / "config", tmp_path / "kuberc"
    kubeconfig.write_text(json.dumps(cluster.kubeconfig(plugin.user())))
    kuberc.write_text("kind: Preference\ncredentialPluginPolicy: DenyAll\n")
    process = forward.run("--kubeconfig", kubeconfig, "--kuberc", kuberc, "tcp", "svc/web", ":80")
    assert (process.status, plugin.runs) == (1, [])
    assert "DenyAll" in process.stderr
