"""`requests`, or any SDK that takes a base URL. The local port speaks plain HTTP, and adds the TLS."""

import requests

import forward

rest = forward.Target.service("api-rest", scheme="https", tls=forward.Tls(secret="api-rest-client"))
with forward.sync.connect() as cluster, cluster.forward_http(rest) as local, requests.Session() as session:
    session.trust_env = False  # or HTTP_PROXY would apply to the local port
    print(session.get(f"{local.url}/v0/volumes", timeout=30).text)
