"""Many connections with every ending must leave nothing behind; then traffic must never be silently wrong."""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import resource
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from tests.soak import endings, traffic
from tests.soak.crowd import Crowd
from tests.soak.uploads import Uploads
from tests.support import cluster, network
from tests.support.process import Process
from tests.support.relay import installed_relay
from tests.support.waiting import wait_until


@dataclass(frozen=True)
class Plan:
    held: int
    connections: int
    stalled: tuple[tuple[int, int], ...]
    """How many downloads stall at once, and the resident MiB that the subject must stay under."""
    aborted_rounds: int
    aborted_at_once: int
    traffic_seconds: int
    """At the least: every fault happens once, however long that takes."""
    idle_seconds: int
    """After which the subject closes surplus tunnels. 0 leaves it as it is shipped."""


FULL = Plan(1000, 20_000, ((80, 64), (1000, 160)), 5, 200, traffic_seconds=120, idle_seconds=0)
SHORT = Plan(100, 400, ((80, 64),), 2, 50, traffic_seconds=0, idle_seconds=1)
AFTER_ABORTS_MIB = 55
# What downloads that stall at their start may take of the windows' budget.
RELAY_WINDOWS_MIB = 16
# Every stalled download fills ten of the kernel's buffers.
CAPPED_BUFFERS = 64 * 1024
AT_ONCE = 48
MIB = 1 << 20

# How far above the start each count may settle. Descriptors vary with the apiserver connections at rest,
# containerd's with the kubelet's calls, and memory with caches and the pages that a few live objects pin.
SLACK = {"tasks": 0, "tunnels": 0, "descriptors": 2, "containerd's descriptors": 3, "heap blocks": 5000}
SLACK |= {"malloc KiB": 4096, "resident MiB": 24}
RELAY_SLACK = {
    "relay's connections": 0,
    "relay's descriptors": 2,
    "relay's windows KiB": 0,
    "relay's resident MiB": 24,
}


class Soak:
    def __init__(self, plan, subject, namespace, relay):
        self._plan, self._subject, self._namespace, self._relay = plan, subject, namespace, relay
        self._slack = SLACK | (RELAY_SLACK if relay else {})
        names = ["script", "closed", "http", "doomed"]
        self._ports = SimpleNamespace(**dict(zip(names, subject.ports, strict=True)))
        self._uploads = self._ports.uploads = Uploads(self._ports.script)
        self.problems = []

    def run(self):
        self._churn(list(endings.SHARES))  # so that imports and caches are not taken for leaks
        start = self._at_rest()
        self._abort_rounds()
        for count, most in self._plan.stalled:
            self._stall(count, most + RELAY_WINDOWS_MIB * bool(self._relay))
            self._level_with(start, {"tasks": 0})
        peak = self._hold()
        self._level_with(start, {"tasks": 0})  # or the next clients could meet the limit of connections
        mix = [ending for ending, share in endings.SHARES.items() for _ in range(share)]
        mix *= self._plan.connections // len(mix)
        random.Random(0).shuffle(mix)
        self._churn(mix)
        print(f"made {len(mix)} connections:", _listed(Counter(ending.__name__ for ending in mix)))
        self._check_uploads()
        end = self._level_with(start, self._slack)
        print(f"{'':26}{'start':>9}{f'{self._plan.held} held':>11}{'end':>9}")
        for name in start:
            print(f"{name:26}{start[name]:9}{peak[name]:11}{end[name]:9}")
        self._traffic()
        self._check_uploads()
        ours = {k: v for k, v in self._slack.items() if k not in ("containerd's descriptors", "heap blocks")}
        print("after the faults:", _listed(self._level_with(start, ours)))

    def _abort_rounds(self):
        """With the collector off, since a cycle through an error would keep each one's buffers."""
        subject, plan = self._subject, self._plan
        subject.signal(signal.SIGUSR2)
        for _ in range(plan.aborted_rounds):
            with self._opened(endings.stalled, plan.aborted_at_once):
                pass
        with contextlib.suppress(AssertionError):
            wait_until(lambda: subject.memory() < AFTER_ABORTS_MIB * MIB, what="memory to come back")
        self._check_memory(
            f"after {plan.aborted_rounds} rounds of {plan.aborted_at_once} aborted downloads",
            subject.memory(),
            AFTER_ABORTS_MIB,
        )
        subject.signal(signal.SIGUSR2)

    def _stall(self, count, most):
        status = Path(f"/proc/{self._subject.pid}/status")
        status.with_name("clear_refs").write_text("5")  # the peak starts afresh
        with self._opened(endings.stalled, count):
            time.sleep(3)  # a stalled tunnel is still read at each tick, until its share is full
            for ending in (endings.clean, endings.clean_http, endings.closed_by_pod):
                ending(self._ports)
            peak = int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) * 1024
        self._check_memory(f"at the peak, with {count} stalled downloads", peak, most)

    def _check_memory(self, when, resident, most):
        print(line := f"{resident // MIB} MiB resident {when}")
        if resident >= most * MIB:
            self.problems.append(f"{line}; the limit is {most}")

    def _hold(self):
        with self._opened(endings.echoing, self._plan.held) as held, _clients() as pool:
            list(pool.map(endings.check_echo, held))
            return self._census()

    @contextlib.contextmanager
    def _opened(self, open_, count):
        with _clients() as pool, contextlib.ExitStack() as stack:
            yield [*map(stack.enter_context, pool.map(open_, [self._ports] * count))]

    def _churn(self, mix):
        def attempt(ending):
            try:
                return ending(self._ports)
            except (OSError, AssertionError) as error:
                return f"{ending.__name__}: {error!r}"

        with _clients() as pool:
            failures = Counter(filter(None, pool.map(attempt, mix)))
        self.problems += [f"{count} times {failure}" for failure, count in failures.items()]

    def _check_uploads(self):
        wrong = self._uploads.count_not_delivered_once()
        print(line := f"{wrong} of {len(self._uploads.digests)} TCP uploads did not arrive whole and once")
        if wrong:
            self.problems.append(line)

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
        # Port-forward cannot pass a half-close on, so only the relay's clients can wait for an upload's end.
        everyone = clients + [self._uploads.send_and_wait] * 2 * bool(self._relay)
        with Crowd(*everyone[::2], *map(network.at("far"), everyone[1::2])) as crowd:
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
        if self._relay:
            print(
                f"failed where no pod was killed: {(lost := sum(client.failures for client in clients[4:]))}"
            )
            if lost:
                self.problems.append(f"{lost} requests failed because a part of the control plane restarted")
        if crowd.results[traffic.WRONG]:
            self.problems.append(f"some responses were {traffic.WRONG}")
        cluster.wait_until_settled()

    def _kill_pod(self):
        pods = wait_until(lambda: self._namespace.pods("app=app"), 90, what="a pod to kill")
        self._namespace("delete", "pod", min(pods), "--force", "--grace-period=0")

    def _at_rest(self):
        """The counts, once only the spare tunnels are left."""
        spares = 1 if self._relay else 2 * 4  # its link, or two for each of the pods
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
        counts = json.loads(subject.stdout.splitlines()[-1]) | {
            "resident MiB": subject.memory() // MIB,
            "descriptors": subject.descriptors(),
            "containerd's descriptors": len(os.listdir(f"/proc/{cluster.part_pid('containerd')}/fd")),
        }
        return counts | (self._relay_census() if self._relay else {})

    def _relay_census(self):
        [pod] = self._relay.pods
        metric = partial(self._relay.metric, pod=pod)
        return {
            "relay's connections": int(metric("forward_relay_connections_active")),
            "relay's descriptors": int(metric("process_open_fds")),
            "relay's windows KiB": int(metric("forward_relay_budget_bytes", state="used")) // 1024,
            "relay's resident MiB": int(metric("process_resident_memory_bytes")) // MIB,
        }


def _clients():
    """Half of the threads are far clients."""
    places = itertools.cycle(["near", "far"])
    return ThreadPoolExecutor(AT_ONCE, initializer=lambda: network.move(next(places)))


def _listed(counts):
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--short", action="store_true", help="the form that CI runs")
    parser.add_argument("--relay", action="store_true", help="by the transport relay")
    arguments = parser.parse_args()
    plan = SHORT if arguments.short else FULL
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.stdout.reconfigure(line_buffering=True)
    with contextlib.ExitStack() as stack:
        namespace = cluster.create_namespace()
        stack.callback(cluster.delete_namespace, namespace)
        namespace.deploy("app", replicas=2)
        relay = stack.enter_context(installed_relay()) if arguments.relay else None
        cluster.run(cluster.CLUSTER, "network", "far")  # so that it is there to be capped
        cluster.run(cluster.CLUSTER, "buffers", CAPPED_BUFFERS)
        stack.callback(cluster.run, cluster.CLUSTER, "buffers")
        forwards = [
            "tcp:default:script",
            "tcp:default:closed",
            "http:default:80",
            f"http:{namespace.name}:80",
        ]
        argv = [
            sys.executable,
            "-m",
            "tests.soak.subject",
            plan.idle_seconds,
            relay.name if relay else "",
            *forwards,
        ]
        subject = stack.enter_context(Process(*argv, cwd=cluster.ROOT)).wait_for_ports(len(forwards))
        soak = Soak(plan, subject, namespace, relay)
        try:
            soak.run()
        except (AssertionError, OSError) as error:
            soak.problems.append(repr(error))
        if soak.problems:
            print(subject.stderr[-4000:], *(f"FAILED: {problem}" for problem in soak.problems), sep="\n")
    return bool(soak.problems)


if __name__ == "__main__":
    sys.exit(main())
