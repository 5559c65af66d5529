"""`grpcio` over TLS, which it does itself, from end to end: python with_grpc.py ca.crt"""

import sys
from pathlib import Path

import grpc

import forward

credentials = grpc.ssl_channel_credentials(Path(sys.argv[1]).read_bytes())
options = [
    ("grpc.ssl_target_name_override", "store.example.com"),  # the certificate's name, not the local address
    ("grpc.enable_http_proxy", 0),
]
with (
    forward.sync.connect() as cluster,
    cluster.forward_tcp(forward.Target.service("store", port="grpc")) as local,
    grpc.secure_channel(f"{local.host}:{local.port}", credentials, options) as channel,
):
    # A generated stub takes the channel as usual. This is the standard health check, without one.
    check: "grpc.UnaryUnaryMultiCallable[bytes, bytes]" = channel.unary_unary("/grpc.health.v1.Health/Check")
    print("serving" if check(b"", timeout=30) == b"\x08\x01" else "not serving")
