"""A cluster's health as `forward run` reports it, with real tokens and in real time."""

import json
import time

from tests.support.running import Running

RIGHTS = {
    "services": "list watch",
    "endpointslices.discovery.k8s.io": "list watch",
    "pods/portforward": "create",
}
WEB = {"name": "web", "namespace": "default", "port": 80}


def test_a_revoked_token_shows_then_makes_it_unready_and_a_new_one_mends_that(
    forward, account, kubectl, tmp_path
):
    kubeconfigs = {"watched": account(RIGHTS), "probed": account({}), "narrow": account({})}
    forwards = [
        {"name": "a", "required": True, "target": WEB | {"cluster": "watched"}},
        {"name": "b", "protocol": "http", "target": WEB | {"cluster": "probed", "transport": "proxy"}},
        {"name": "c", "target": WEB | {"cluster": "narrow"}},
    ]
    config = {
        "clusters": {name: {"kubeconfig": str(path), "trusted": True} for name, path in kubeconfigs.items()},
        "forwards": [each | {"listen": 0} for each in forwards],
    }
    running = Running(forward, tmp_path, config)

    def ups():
        return [running.metric(f'forward_cluster_up{{cluster="{name}"}}') for name in kubeconfigs]

    running.wait_for(lambda status: status["ready"] and all(c["up"] for c in status["clusters"]), "a start")
    kubectl("delete", "serviceaccount", kubeconfigs["watched"].name, kubeconfigs["probed"].name)
    running.process.wait_for_log("the cluster watched is down: .*401", deadline=40)
    down_at = time.time()
    assert running.ask("/readyz")[0] == 200
    last_success = running.metric('forward_cluster_last_success_timestamp_seconds{cluster="watched"}')
    assert 0 < down_at - last_success < 15

    running.wait_for(lambda status: not status["ready"], "the end of the grace")
    assert ups() == [0, 0, 1]
    assert "a needs the cluster watched, which is down" in running.ask("/readyz")[1]
    status = forward.run("status", "--admin", f"unix:{running.socket}").stdout
    assert "cluster probed is down: the apiserver does not accept the credentials" in status

    token = json.loads(kubeconfigs["watched"].read_text())["users"][0]["user"]["token"]
    account(RIGHTS).replace(kubeconfigs["watched"])
    running.process.wait_for_log("(?s)watched has a rotated kubeconfig.*watched is up again")
    assert (running.ask("/readyz")[0], ups()) == (200, [1, 0, 1])
    assert token not in running.process.stderr
