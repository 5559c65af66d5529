"""redis-py's cluster client. Redis sends it from member to member by pod IP, so each pod gets a port."""

from contextlib import ExitStack

from redis.cluster import RedisCluster

import forward

with forward.sync.connect() as cluster, ExitStack() as stack:
    members = {}
    for pod in cluster.api("pods").list(label_selector="app=redis", field_selector="status.phase=Running"):
        local = stack.enter_context(
            cluster.forward_tcp(forward.Target.pod(pod["metadata"]["name"], port=6379))
        )
        members[pod["status"]["podIP"]] = local.host, local.port

    host, port = next(iter(members.values()))
    with RedisCluster(host, port, address_remap=lambda address: members.get(address[0], address)) as redis:
        print(redis.incr("apples"), redis.incr("pears"))  # these keys belong to different members
