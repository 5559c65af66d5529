"""An operator that passes its own proxy variables down to the Deployments that it applies.

It keeps a Deployment for each ConfigMap that has the label example.com/worker, with that map's `image`.
"""

import asyncio
from typing import Any

import forward


def deployment_for(owner: dict[str, Any]) -> dict[str, Any]:
    name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
    container = {"name": "worker", "image": owner["data"]["image"], "env": forward.read_proxy_vars_from_env()}
    return {
        "metadata": {
            "name": name,
            "ownerReferences": [{"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": uid}],
        },
        "spec": {
            "selector": {"matchLabels": {"worker": name}},
            "template": {"metadata": {"labels": {"worker": name}}, "spec": {"containers": [container]}},
        },
    }


async def main() -> None:
    async with (
        forward.aio.connect() as cluster,
        cluster.api("configmaps").watch(label_selector="example.com/worker") as events,
    ):
        deployments = cluster.api("deployments.apps")
        async for event in events:
            if event.type != "DELETED":  # a Deployment is deleted with its owner
                await deployments.apply(deployment_for(event.object), field_manager="workers", force=True)


asyncio.run(main())
