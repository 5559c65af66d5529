"""Kubeconfigs, certificates and an exec plugin whose answers a test dictates."""

import base64
import json
import ssl
from datetime import UTC, datetime, timedelta

import trio
import trio.testing
import trustme

V1 = "client.authentication.k8s.io/v1"


def replace_file(path, content):
    """Swap in text, or a dict as JSON, in one step."""
    scratch = path.with_name(f"{path.name}.new")
    scratch.write_text(content if isinstance(content, str) else json.dumps(content))
    scratch.replace(path)
    return path


class Plugin:
    def __init__(self, folder):
        self.path = folder / "plugin"
        self._body, self._runs = folder / "plugin-body", folder / "plugin-runs"
        self._runs.touch()
        self.path.write_text(f'#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" >> {self._runs}\n. {self._body}\n')
        self.path.chmod(0o755)

    def user(self, **settings):
        """A kubeconfig's user that runs it."""
        return {"exec": {"apiVersion": V1, "command": str(self.path), "interactiveMode": "Never", **settings}}

    def does(self, script):
        replace_file(self._body, script)

    def answers(self, *, lasts=None, first="", **status):
        """Run the shell code `first`, then print a credential, which may use its variables."""
        if lasts is not None:
            status["expirationTimestamp"] = (datetime.now(UTC) + timedelta(seconds=lasts)).isoformat()
        credential = json.dumps({"apiVersion": V1, "kind": "ExecCredential", "status": status})
        self.does(f"{first}\ncat <<END\n{credential}\nEND\n")

    @property
    def runs(self):
        """The `KUBERNETES_EXEC_INFO` of each run so far."""
        return [json.loads(line) for line in self._runs.read_text().splitlines()]


def document(user=None, name="one", namespace=None, **cluster):
    """A kubeconfig whose one context, cluster and user are all called `name`."""
    return {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
        "clusters": [{"name": name, "cluster": {"server": f"https://{name}.test", **cluster}}],
        "users": [{"name": name, "user": user}],
    }


def inline(**pems):
    """`client_key=PEM` as `{"client-key-data": BASE64}`."""
    return {f"{key.replace('_', '-')}-data": base64.b64encode(pem).decode() for key, pem in pems.items()}


def authorization(access):
    return dict(access.headers).get(b"Authorization", b"").decode()


class Authority:
    """Issues client certificates, and plays the server that asks for them."""

    def __init__(self):
        self.ca = trustme.CA()
        self.pem = self.ca.cert_pem.bytes()
        self.server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.ca.issue_cert("127.0.0.1", "one.test").configure_cert(self.server)
        self.ca.configure_trust(self.server)
        self.server.verify_mode = ssl.CERT_OPTIONAL

    def issue(self, name):
        leaf = self.ca.issue_cert(name)
        return leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes()

    async def identify(self, access):
        """Shake hands with `access.tls`, and return the name on its certificate, if it shows one."""
        near, far = trio.testing.memory_stream_pair()
        server = trio.SSLStream(far, self.server, server_side=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.do_handshake)
            nursery.start_soon(trio.SSLStream(near, access.tls, server_hostname="one.test").do_handshake)
        certificate = server.getpeercert()
        return certificate and certificate["subjectAltName"][0][1]
