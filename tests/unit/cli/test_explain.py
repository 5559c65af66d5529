"""What `explain -f`, and so `helm test`, makes of a gateway's clusters."""

import json

import pytest

from forward.daemon.source import Source
from forward.explain import explain_forwards
from forward.model.spec import ClusterSpec
from tests.support.apiserver import Apiserver
from tests.support.running import save


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["good", "silent", "unmounted", "unborn"], [True, None, None, None]),
        (["good", "revoked", "toolless"], [True, False, False]),
        (["silent", "unmounted", "unborn"], [False, False, False]),
    ],
)
async def test_a_cluster_that_is_away_fails_only_if_none_works(tmp_path, names, expected):
    async with Apiserver(tls=True).running() as good, Apiserver().running() as silent:
        silent.hang(times=10)
        silent.write_kubeconfig(tmp_path / "silent")
        good.write_kubeconfig(tmp_path / "good")
        plugin = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": str(tmp_path / "none")}
        for name, user in {"revoked": {"token": "old"}, "toolless": {"exec": plugin}}.items():
            kubeconfig = good.kubeconfig() | {"users": [{"name": "scripted", "user": user}]}
            (tmp_path / name).write_text(json.dumps(kubeconfig))
        config = {
            "clusters": {name: {"kubeconfig": name, "trusted": True} for name in names if name != "unborn"},
            "clusterSecrets": {"namespace": "tenants"},
            "forwards": [
                {"name": "any", "listen": 0, "protocol": "gateway", "options": {"allowClusters": names}}
            ],
        }
        save(file := tmp_path / "forward.yaml", config)
        findings = await explain_forwards(Source(str(file)).load(), ClusterSpec(good.kubeconfig()), None, 2)
    works = {finding.cluster: finding.works for finding in findings}
    assert [works[name] for name in names] == expected, findings
