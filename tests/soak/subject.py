"""The process under soak: the product's engine, which on SIGUSR1 says what it holds.

SIGUSR2 turns its garbage collector off, or on again.

python -m tests.soak.subject IDLE_SECONDS RELAY PROTOCOL:NAMESPACE:PORT...

RELAY is its namespace, or empty for port-forward.
"""

import ctypes
import gc
import json
import signal
import sys

import trio

from forward.cli import logs
from forward.concurrency.tuning import run_server
from forward.engine import open_engine
from forward.http import pool
from forward.model.spec import ClusterSpec, ForwardSpec
from forward.model.target import Target
from forward.system import heap
from forward.transports.portforward import pool as portforward
from forward.transports.portforward.tunnel import Tunnel


def tasks_under(task):
    return 1 + sum(tasks_under(child) for nursery in task.child_nurseries for child in nursery.child_tasks)


class Mallinfo(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def malloc_in_use():
    """With TLS and zlib, which Python's own counts leave out."""
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Mallinfo
    info = mallinfo()
    return info.field4 + info.field7  # hblkhd and uordblks


def census():
    """Counted from the heap and from trio, not from the product's own books."""
    gc.collect()
    return {
        "tasks": tasks_under(trio.lowlevel.current_root_task()),
        "tunnels": sum(type(each) is Tunnel for each in gc.get_objects()),
        "heap blocks": sys.getallocatedblocks(),
        "malloc KiB": malloc_in_use() // 1024,
    }


async def serve(relay, forwards):
    cluster, transport = ClusterSpec(relay=relay or None), "relay" if relay else "auto"
    with trio.open_signal_receiver(signal.SIGUSR1, signal.SIGUSR2) as signals:
        async with open_engine({None: cluster}) as engine:
            for name in forwards:
                protocol, namespace, port = name.split(":")
                target = Target.service("app", namespace=namespace, port=port, transport=transport)
                forward = await engine.add(ForwardSpec(name, protocol=protocol, target=target))
                await forward.context.dialer().wait_ready(60, http=protocol == "http")
                print(f"Forwarding from 127.0.0.1:{forward.listener.port} -> {name}", flush=True)
            async for number in signals:
                if number == signal.SIGUSR1:
                    print(json.dumps(census()), flush=True)
                else:
                    (gc.disable if gc.isenabled() else gc.enable)()


if __name__ == "__main__":
    if idle := int(sys.argv[1]):
        portforward.IDLE_TICKS = pool.IDLE_SECONDS = idle
    portforward.REST_TICKS = sys.maxsize  # spares that close by themselves would hide as many leaked tunnels
    logs.start()
    heap.expect_large_blocks()
    run_server(serve, sys.argv[2], sys.argv[3:])
