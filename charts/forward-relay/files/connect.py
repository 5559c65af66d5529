"""`helm test`: the relay answers, refuses what it must, and reaches each destination."""

import sys

import trio

import forward


async def connect(cluster, host, port):
    stream = await cluster.open_stream(forward.Target.host(host, port=int(port)))
    await stream.aclose()  # which waits for the relay's answer


async def main(namespace, *destinations):
    async with forward.connect(relay=namespace) as cluster:
        try:
            await connect(cluster, "127.0.0.1", 9099)
        except forward.NotAllowed:
            print("the relay answers, and refuses its own loopback")
        else:
            return "the relay connected to its own loopback"
        for destination in destinations:
            host, _, port = destination.rpartition(":")
            await connect(cluster, host.strip("[]"), port)
            print(f"{destination}: reached")
    return 0


try:
    sys.exit(trio.run(main, *sys.argv[1:]))
except forward.ForwardError as error:
    sys.exit(f"FAILED: {error}")
