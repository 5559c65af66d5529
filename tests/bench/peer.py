"""Runs a library peer as a process: peer.py NAME NAMESPACE POD LOCAL_PORT POD_PORT."""

import asyncio
import os
import signal
import sys

name, namespace, pod = sys.argv[1:4]
local, remote = map(int, sys.argv[4:6])


async def serve_kr8s():
    from kr8s.asyncio.objects import Pod

    found = await Pod.get(pod, namespace=namespace)
    await found.portforward(remote, local_port=local).run_forever()


if name == "kr8s":
    asyncio.run(serve_kr8s())
else:
    import portforward

    quiet = portforward.LogLevel.ERROR
    with portforward.forward(namespace, pod, local, remote, os.environ["KUBECONFIG"], 0, quiet):
        signal.pause()
