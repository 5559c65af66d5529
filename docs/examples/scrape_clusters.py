"""Scrapes one Service in each of many clusters, over connections that are kept between scrapes.

python scrape_clusters.py app.kubernetes.io/name=prometheus 9090 /metrics eu us asia
"""

import asyncio
import sys

import forward

INTERVAL = 15


async def scrape_forever(context: str, target: forward.Target, path: str) -> None:
    """One cluster's trouble, even at its login, holds up no other."""
    while True:
        try:
            async with forward.aio.connect(context=context) as cluster:
                while True:
                    await scrape(cluster, context, target, path)
                    await asyncio.sleep(INTERVAL)
        except forward.ForwardError as error:
            print(f"{context}: cannot connect: {error}", flush=True)
            await asyncio.sleep(INTERVAL)


async def scrape(cluster: forward.aio.Cluster, context: str, target: forward.Target, path: str) -> None:
    try:
        response = await cluster.request("GET", target, path, timeout=10)
        response.raise_for_status()
        print(f"{context}: {len(response.text.splitlines())} line(s)", flush=True)
    except forward.ForwardError as error:
        print(f"{context}: {error}", flush=True)


async def main(selector: str, port: str, path: str, *contexts: str) -> None:
    target = forward.Target.service(selector=selector, port=port, all_namespaces=True, balance="one")
    await asyncio.gather(*(scrape_forever(context, target, path) for context in contexts))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
