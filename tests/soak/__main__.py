"""Many connections with every ending must leave nothing behind; then traffic must never be silently wrong."""

import argparse
import contextlib
import itertools
import json
import os
import random
import resource
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

from tests.soak import endings, traffic
from tests.soak.crowd import Crowd
from tests.support import cluster
from tests.support.process import Process
from tests.support.waiting import wait_until


@dataclass(frozen=True)
class Plan:
    held: int
    connections: int
    traffic_seconds: int
    """At the least: every fault happens once, however long that takes."""
    idle_seconds: int
    """After which the subject closes surplus tunnels. 0 leaves it as it is shipped."""


FULL = Plan(held=1000, connections=20_000, traffic_seconds=120, idle_seconds=0)
SHORT = Plan(held=100, connections=400, traffic_seconds=0, idle_seconds=1)
AT_ONCE = 48
MIB = 1 << 20

# How far above the start each count may settle. Descriptors vary with the apiserver connections at rest,
# containerd's with the kubelet's calls, and memory with caches and the pages that a few live objects pin.
SLACK = {"tasks": 0, "tunnels": 0, "descriptors": 2, "containerd's descriptors": 3, "heap blocks": 5000}
SLACK |= {"malloc KiB": 4096, "resident MiB": 24}


class Soak:
    def __init__(self, plan, subject, namespace):
        self._plan, self._subject, self._namespace = plan, subject, namespace
        names = ["script", "closed", "http", "doomed"]
        self._ports = SimpleNamespace(**dict(zip(names, subject.ports, strict=True)))
        self.problems = []

    def run(self):
        self._churn(list(endings.SHARES))  # so that imports and caches are not taken for leaks
        start = self._at_rest()
        peak = self._hold()
        self._level_with(start, {"tasks": 0})  # or the next clients could meet the limit of connections
        mix = [ending for ending, share in endings.SHARES.items() for _ in range(share)]
        mix *= self._plan.connections // len(mix)
        random.Random(0).shuffle(mix)
        self._churn(mix)
        print(f"made {len(mix)} connections:", _listed(Counter(ending.__name__ for ending in mix)))
        end = self._level_with(start, SLACK)
        print(f"{'':26}{'start':>9}{f'{self._plan.held} held':>11}{'end':>9}")
        for name in start:
            print(f"{name:26}{start[name]:9}{peak[name]:11}{end[name]:9}")
        self._traffic()
        ours = {name: SLACK[name] for name in ("tasks", "tunnels", "descriptors")}
        print("after the faults:", _listed(self._level_with(start, ours)))

    def _hold(self):
        with ThreadPoolExecutor(AT_ONCE) as pool, contextlib.ExitStack() as stack:
            held = [*map(stack.enter_context, pool.map(endings.echoing, [self._ports] * self._plan.held))]
            list(pool.map(endings.check_echo, held))
            return self._census()

    def _churn(self, mix):
        def attempt(ending):
            try:
                return ending(self._ports)
            except (OSError, AssertionError) as error:
                return f"{ending.__name__}: {error!r}"

        with ThreadPoolExecutor(AT_ONCE) as pool:
            failures = Counter(filter(None, pool.map(attempt, mix)))
        self.problems += [f"{count} times {failure}" for failure, count in failures.items()]

    def _traffic(self):
        # A body that ends with its connection looks whole when its pod is killed, inside the cluster too.
        # So those come from pods that stay, and only their tunnels break.
        clients = [traffic.Client(self._ports.doomed, ["length", "chunked"], seed) for seed in range(4)]
        clients += [traffic.Client(self._ports.http, ["length", "chunked", "close"], seed) for seed in (4, 5)]
        faults = {"pod": self._kill_pod}
        faults |= {
            part: partial(cluster.restart, part) for part in ("containerd", "kubelet", "etcd", "apiserver")
        }
        done, end = Counter(), time.monotonic() + self._plan.traffic_seconds
        with Crowd(*clients) as crowd:
            for name in itertools.cycle(faults):
                served = crowd.results[traffic.SERVED]
                wait_until(lambda n=served: crowd.results[traffic.SERVED] > n + 30, 90, what="service")
                if len(done) == len(faults) and time.monotonic() > end:
                    break
                faults[name]()
                done[name] += 1
        for client in clients:
            client.close()
        print("killed:", _listed(done))
        for verdict in (traffic.SERVED, traffic.LOUD, traffic.WRONG):
            print(f"{verdict}: {crowd.results[verdict]}")
        self.problems += [f"{count} times {failure}" for failure, count in crowd.failures.items()]
        if crowd.results[traffic.WRONG]:
            self.problems.append(f"some responses were {traffic.WRONG}")
        cluster.wait_until_settled()

    def _kill_pod(self):
        pods = wait_until(lambda: self._namespace.pods("app=app"), 90, what="a pod to kill")
        self._namespace("delete", "pod", min(pods), "--force", "--grace-period=0")

    def _at_rest(self):
        """The counts, once only the spare tunnels are left."""
        spares = 2 * 4  # for each of the pods
        return wait_until(lambda: (now := self._census())["tunnels"] == spares and now, 60, what="rest")

    def _level_with(self, start, slack):
        deadline = time.monotonic() + 90
        while True:
            now = self._census()
            above = [name for name in slack if now[name] > start[name] + slack[name]]
            if not above or time.monotonic() > deadline:
                self.problems += [f"{name} rose from {start[name]} to {now[name]}" for name in above]
                return now
            time.sleep(0.5)

    def _census(self):
        subject, lines = self._subject, self._subject.stdout.count("\n")
        subject.signal(signal.SIGUSR1)
        subject.wait_for(lambda: subject.stdout.count("\n") > lines, "a census")
        return json.loads(subject.stdout.splitlines()[-1]) | {
            "resident MiB": subject.memory() // MIB,
            "descriptors": subject.descriptors(),
            "containerd's descriptors": len(os.listdir(f"/proc/{cluster.part_pid('containerd')}/fd")),
        }


def _listed(counts):
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--short", action="store_true", help="the form that CI runs")
    plan = SHORT if parser.parse_args().short else FULL
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.stdout.reconfigure(line_buffering=True)
    with contextlib.ExitStack() as stack:
        namespace = cluster.create_namespace()
        stack.callback(cluster.delete_namespace, namespace)
        namespace.deploy("app", replicas=2)
        forwards = [
            "tcp:default:script",
            "tcp:default:closed",
            "http:default:80",
            f"http:{namespace.name}:80",
        ]
        argv = [sys.executable, "-m", "tests.soak.subject", plan.idle_seconds, *forwards]
        subject = stack.enter_context(Process(*argv, cwd=cluster.ROOT)).wait_for_ports(len(forwards))
        soak = Soak(plan, subject, namespace)
        try:
            soak.run()
        except AssertionError as error:
            soak.problems.append(str(error))
        if soak.problems:
            print(subject.stderr[-4000:], *(f"FAILED: {problem}" for problem in soak.problems), sep="\n")
    return bool(soak.problems)


if __name__ == "__main__":
    sys.exit(main())
