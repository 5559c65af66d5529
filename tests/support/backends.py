"""Backends that ask who is calling. Each answers with the caller's common name and `Authorization`."""

import base64
import contextlib
import ssl

import trio
import trustme

from tests.support.exchange import web
from tests.support.waiting import wait_until

NGINX = """
daemon off;
pid /tmp/nginx.pid;
events {}
http {
  access_log off;
  client_body_temp_path /tmp/body; proxy_temp_path /tmp/proxy; fastcgi_temp_path /tmp/fastcgi;
  uwsgi_temp_path /tmp/uwsgi; scgi_temp_path /tmp/scgi;
  map $ssl_client_s_dn $caller { ~CN=([^,]+) $1; }
  server {
    listen 8443 ssl;
    ssl_certificate /files/tls.crt; ssl_certificate_key /files/tls.key;
    ssl_client_certificate /files/ca.crt; ssl_verify_client on;
    return 200 '{"caller": "$caller", "authorization": "$http_authorization", "target": "$request_uri"}';
  }
}
"""


class Issuer:
    """One authority, for servers and clients alike."""

    def __init__(self):
        self._ca = trustme.CA()
        self.pem = self._ca.cert_pem.bytes().decode()

    def issue(self, name, **options):
        """The content of a Secret, as cert-manager writes it."""
        leaf = self._ca.issue_cert(name, common_name=name, **options)
        pems = leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes()
        return {"ca.crt": self.pem, "tls.crt": pems[0].decode(), "tls.key": pems[1].decode()}

    def server_context(self, name, verify_mode=ssl.CERT_REQUIRED):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._ca.issue_cert(name).configure_cert(context)
        self._ca.configure_trust(context)
        context.verify_mode = verify_mode
        return context

    def scripted_pod(self, name, verify_mode=ssl.CERT_REQUIRED):
        """A handler for the scripted apiserver, which has a certificate for `name`."""
        context = self.server_context(name, verify_mode)

        async def handler(stream):
            secured = trio.SSLStream(stream, context, server_side=True, https_compatible=True)

            def answer(head, _):
                names = (secured.getpeercert() or {}).get("subjectAltName")
                sent = dict(head.headers).get(b"authorization", b"")
                return {"caller": names and names[0][1], "authorization": sent.decode(), "server": name}

            with contextlib.suppress(trio.BrokenResourceError):
                await web(answer)(secured)

        return handler


def secret(name, content, namespace=None):
    data = {key: base64.b64encode(text.encode()).decode() for key, text in content.items()}
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}


def host_pod(name, command, port, *, labels=None, files=None, folders=("/usr",)):
    """A pod that runs one of the host's programs, with the Secret `files` at /files."""
    volumes = {folder: {"hostPath": {"path": str(folder)}} for folder in folders}
    volumes |= {"/files": {"secret": {"secretName": files}}} if files else {}
    container = {
        "name": "main",
        "image": "localhost/host:1",
        "command": [str(word) for word in command],
        "readinessProbe": {"tcpSocket": {"port": port}, "periodSeconds": 1},
        "volumeMounts": [
            {"name": f"v{i}", "mountPath": str(path), "readOnly": True} for i, path in enumerate(volumes)
        ],
    }
    spec = {
        "containers": [container],
        "terminationGracePeriodSeconds": 1,
        "volumes": [{"name": f"v{i}"} | source for i, source in enumerate(volumes.values())],
    }
    metadata = {"name": name, "labels": labels or {"pod": name}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def service(name, port_name, port, labels=None):
    """For the `host_pod` of the same name."""
    spec = {"selector": {"pod": name}, "ports": [{"name": port_name, "port": port}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "labels": labels}, "spec": spec}


def deploy_rest(kubectl, issuer, *names):
    """For each name: nginx, which demands a client certificate, behind a Service labelled app=api-rest."""
    for name in names:
        kubectl.apply(
            secret(name, issuer.issue(f"{name}.{kubectl.name}.svc") | {"nginx.conf": NGINX}),
            host_pod(name, ["/usr/sbin/nginx", "-e", "stderr", "-c", "/files/nginx.conf"], 8443, files=name),
            service(name, "https", 8443, {"app": "api-rest"}),
        )
    wait_until(lambda: all(map(kubectl.endpoints, names)), 90, what="nginx")
