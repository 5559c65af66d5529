"""`forward run` asks the chart's relay whether its rules allow each destination."""

import json
from contextlib import asynccontextmanager

import pytest
import trio

from forward.concurrency.nurseries import open_background
from forward.daemon.serve import open_daemon
from forward.daemon.source import Source
from forward.daemon.status import describe
from forward.model.errors import Timeout
from forward.model.spec import ClusterSpec
from tests.support.relay import LoopbackPolicy
from tests.support.relay_scene import open_relay_scene


@asynccontextmanager
async def running(scene, folder, host):
    entry = {"name": "db", "listen": 0, "required": True, "target": {"kind": "host", "name": host, "port": 1}}
    (file := folder / "forward.json").write_text(json.dumps({"forwards": [entry]}))
    cluster = ClusterSpec(scene.api.kubeconfig(), relay="door")
    async with open_daemon(Source(str(file)), cluster) as daemon, open_background() as nursery:
        nursery.start_soon(daemon.run)
        yield daemon


async def test_a_forward_is_not_ready_until_the_rules_allow_its_destination(tmp_path, caplog, monkeypatch):
    async with open_relay_scene() as scene, running(scene, tmp_path, "localhost") as daemon:
        await daemon.wait_ready(20)

    with monkeypatch.context() as rules:
        rules.delattr(LoopbackPolicy, "check_name")
        async with open_relay_scene() as scene, running(scene, tmp_path, "localhost") as daemon:
            with pytest.raises(Timeout, match="no rule of the relay allows it"):
                await daemon.wait_ready(15)
            assert describe(daemon.state)["forwards"][0]["state"] == "waiting"
            assert sum("db: " in line and "no rule" in line for line in caplog.messages) == 1
            rules.undo()
            await daemon.wait_ready(20)


async def test_a_relay_that_is_away_does_not_count_as_a_refusal(tmp_path):
    async with open_relay_scene(with_relay=False) as scene, running(scene, tmp_path, "localhost") as daemon:
        await daemon.wait_ready(20)
        await trio.sleep(20)
        assert describe(daemon.state)["ready"]
