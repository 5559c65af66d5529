"""How the start and memory grow with a Service's endpoints, on the scripted apiserver."""

import time

from tests.bench import contenders
from tests.support.apiserver import Apiserver
from tests.support.clients import fetch
from tests.support.exchange import web
from tests.support.process import Process

COMMAND = ("tcp", "svc/web", ":80", "--balance=spread")


def many_endpoints(_name, stage):
    figures = {}
    for count in (100, 1000):
        api = Apiserver()
        for number in range(count):
            api.add_pod(f"web-{number}", {8080: web(b"hello")}, labels={"app": "web"})
        api.add_service("web", {"app": "web"}, {80: 8080})
        with api.in_thread():
            kubeconfig = api.write_kubeconfig(stage.folder / "scripted")
            began = time.perf_counter()
            with Process(contenders.FORWARD, *COMMAND, "--kubeconfig", kubeconfig) as process:
                process.wait_for(lambda: process.ports, "its port", longest_pause=contenders.START_RESOLUTION)
                assert fetch(process.port).body == b"hello"
                figures[f"{count} endpoints, time"] = time.perf_counter() - began
                figures[f"{count} endpoints, memory"] = process.memory() / 1e6
    return figures
