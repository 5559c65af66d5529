"""A relay that puts the apiserver a given round trip away: delay.py PORT UPSTREAM_PORT SECONDS."""

import sys

import trio

PORT, UPSTREAM_PORT, ROUND_TRIP = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])


async def delay(source, sink):
    send, receive = trio.open_memory_channel(1000)

    async def deliver():
        async for due, data in receive:
            await trio.sleep_until(due)
            await sink.send_all(data)
        await sink.send_eof()

    async with trio.open_nursery() as nursery, send:
        nursery.start_soon(deliver)
        async for data in source:
            await send.send((trio.current_time() + ROUND_TRIP / 2, data))


async def relay(client):
    await trio.sleep(ROUND_TRIP)  # TCP's own handshake
    try:
        async with (
            await trio.open_tcp_stream("127.0.0.1", UPSTREAM_PORT) as server,
            trio.open_nursery() as both,
        ):
            both.start_soon(delay, client, server)
            both.start_soon(delay, server, client)
    except* (trio.BrokenResourceError, trio.ClosedResourceError):
        pass


async def main():
    await trio.serve_tcp(relay, PORT, host="127.0.0.1")


trio.run(main)
