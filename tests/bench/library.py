"""Seconds for 200 small requests in turn, beside the official client and kr8s: python -m tests.bench.library

Each turn has a new client, which makes one request before the clock starts. The target is the Service `web`.
"""

import asyncio
import statistics
import time
from functools import partial

import kr8s
import kubernetes
import trio

import forward
from tests.support.cluster import Kubectl

REQUESTS = 200
ROUNDS = 7


def _timed(get):
    get()
    start = time.perf_counter()
    answers = [get() for _ in range(REQUESTS)]
    return time.perf_counter() - start, answers


def _blocking(transport):
    web = forward.Target.service("web", port=80, transport=transport)
    with forward.sync.connect() as cluster:
        return _timed(lambda: cluster.request("GET", web, "/").text)


async def _awaited(connect):
    web = forward.Target.service("web", port=80)
    async with connect() as cluster:
        await cluster.request("GET", web, "/")
        start = time.perf_counter()
        answers = [(await cluster.request("GET", web, "/")).text for _ in range(REQUESTS)]
        return time.perf_counter() - start, answers


def _official():
    with kubernetes.config.new_client_from_config() as client:
        core = kubernetes.client.CoreV1Api(client)
        return _timed(lambda: core.connect_get_namespaced_service_proxy("web:80", "default"))


async def _kr8s():
    """Its asyncio interface, which its blocking one wraps."""
    service = await kr8s.asyncio.objects.Service.get("web", namespace="default")
    await service.proxy_http_get("/", port=80)
    start = time.perf_counter()
    answers = [(await service.proxy_http_get("/", port=80)).text for _ in range(REQUESTS)]
    return time.perf_counter() - start, answers


CONTENDERS = {
    "forward, trio": lambda: trio.run(_awaited, forward.connect),
    "forward, blocking": partial(_blocking, "auto"),
    "forward, asyncio": lambda: asyncio.run(_awaited(forward.aio.connect)),
    "forward, blocking, by /proxy": partial(_blocking, "proxy"),
    "official client": _official,
    "kr8s": lambda: asyncio.run(_kr8s()),
}


def measure() -> dict[str, list[float]]:
    pods = Kubectl().endpoints("web")
    figures = {name: [] for name in CONTENDERS}
    for name, turn in [*CONTENDERS.items()] * ROUNDS:
        seconds, answers = turn()
        assert {answer.strip() for answer in answers} <= pods, f"{name} got a wrong answer"
        figures[name].append(seconds)
    return figures


def main():
    figures = measure()
    medians = {name: statistics.median(seconds) for name, seconds in figures.items()}
    peer = min(medians["official client"], medians["kr8s"])
    print(f"{REQUESTS} requests in turn; median (least to most) of {ROUNDS} rounds; ratio to the faster peer")
    for name, seconds in figures.items():
        spread = f"({min(seconds):.3f} to {max(seconds):.3f})"
        print(f"{name:30} {medians[name]:.3f} s {spread} {medians[name] / peer:.2f}")


if __name__ == "__main__":
    main()
