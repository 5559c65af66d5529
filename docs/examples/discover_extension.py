"""Ask a Cluster API runtime extension which hooks it serves: python discover_extension.py NAME"""

import json
import sys

import trio

import forward

HOOKS = "hooks.runtime.cluster.x-k8s.io/v1alpha1"


async def main(name: str) -> None:
    async with forward.connect() as cluster:
        extension = await cluster.api("extensionconfigs.runtime.cluster.x-k8s.io").get(name)
        target = forward.Target.from_client_config(extension["spec"]["clientConfig"])
        question = {"apiVersion": HOOKS, "kind": "DiscoveryRequest"}
        response = await cluster.request("POST", target, f"/{HOOKS}/discovery", json=question, timeout=10)
    response.raise_for_status()
    print(json.dumps(response.json(), indent=2))


try:
    trio.run(main, sys.argv[1])
except forward.ForwardError as error:
    sys.exit(f"error: {error}")
