"""Exec plugins: commands that print an `ExecCredential`."""

import base64
import json
import math
import os
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from forward.credentials.command import Commands
from forward.credentials.entry import Entry
from forward.credentials.kuberc import permitted
from forward.model.errors import ConfigError, CredentialsError, printable
from forward.system.processes import on_terminal
from forward.text.files import decode_text

_V1 = "client.authentication.k8s.io/v1"
_V1BETA1 = "client.authentication.k8s.io/v1beta1"
_MODES = ("Never", "IfAvailable", "Always")


@dataclass(frozen=True, repr=False)
class Issued:
    token: str | None = None
    certificate: str | None = None
    key: str | None = None
    expiry: float = math.inf
    """A Unix timestamp. The monotonic clock is not used, because it may stop while a laptop sleeps."""


@dataclass(frozen=True)
class ExecPlugin:
    command: str
    args: list[str] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    api_version: str
    mode: str
    install_hint: str
    cluster: dict[str, Any] | None = field(repr=False)

    def __str__(self) -> str:
        return f"the exec plugin {self.command}"

    @classmethod
    def parse(cls, entry: Entry, cluster: Entry, ca: str | None) -> "ExecPlugin":
        command, mode = entry.text("command"), entry.text("interactiveMode") or "IfAvailable"
        if not command:
            raise entry.error("exec needs a command")
        if entry.text("apiVersion") not in (_V1, _V1BETA1):
            raise entry.error(f"exec's apiVersion must be {_V1} or {_V1BETA1}")
        if mode not in _MODES:
            raise entry.error(f"exec's interactiveMode is one of {', '.join(_MODES)}")
        return cls(
            entry.path("command") if os.path.dirname(command) else command,
            entry.texts("args"),
            {variable.text("name"): variable.text("value") for variable in entry.children("env")},
            entry.text("apiVersion"),
            mode,
            entry.text("installHint"),
            _describe_cluster(cluster, ca) if entry.flag("provideClusterInfo") else None,
        )

    def issue(self, commands: Commands) -> Issued:
        program = permitted(self.command)
        interactive = self.mode != "Never" and on_terminal()
        if self.mode == "Always" and not interactive:
            raise CredentialsError(f"{self} has interactiveMode Always, but standard input is not a terminal")
        spec = {"interactive": interactive} | ({"cluster": self.cluster} if self.cluster else {})
        info = json.dumps(
            {"kind": "ExecCredential", "apiVersion": self.api_version, "spec": spec}, default=str
        )
        env = {**self.env, "KUBERNETES_EXEC_INFO": info}
        try:
            output = commands.run(str(self), [program, *self.args], env, interactive=interactive)
        except FileNotFoundError:
            hint = printable(self.install_hint) or "install it, or correct the kubeconfig's command"
            raise CredentialsError(f"{self} was not found: {hint}") from None
        except OSError as error:
            raise CredentialsError(f"cannot run {self}: {str(error.strerror).lower()}") from None
        except ValueError:
            raise ConfigError(f"{self} has a malformed argument or environment variable") from None
        return self.read_output(output)

    def read_output(self, output: bytes) -> Issued:
        try:
            credential = _decode(decode_text(output, "output"))
            version = credential.text("apiVersion")
            status = credential.child("status")
            token, certificate, key, expiry = map(
                status.text, ("token", "clientCertificateData", "clientKeyData", "expirationTimestamp")
            )
        except ConfigError:
            raise CredentialsError(f"{self} printed something other than an ExecCredential") from None
        if version != self.api_version:
            raise CredentialsError(
                f"{self} did not answer in {self.api_version}", cure="correct exec's apiVersion"
            )
        if bool(certificate) != bool(key):
            raise CredentialsError(f"{self} gave only one of clientCertificateData and clientKeyData")
        if not token and not certificate:
            raise CredentialsError(f"{self} gave neither a token nor a client certificate")
        try:
            return Issued(token, certificate, key, parse_time(expiry) if expiry else math.inf)
        except ValueError:
            raise CredentialsError(f"{self} gave an expirationTimestamp that is not RFC 3339") from None


def parse_time(text: str) -> float:
    moment = datetime.fromisoformat(text.upper())
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _decode(text: str) -> Entry:
    from forward.text.yaml import load_like_kubectl  # kubectl takes YAML too

    return Entry({"output": load_like_kubectl(text, "output")}, "output").child("output")


def _describe_cluster(cluster: Entry, ca: str | None) -> dict[str, Any]:
    extensions = {item.text("name"): item.values.get("extension") for item in cluster.children("extensions")}
    details = {
        **{key: cluster.text(key) for key in ("server", "tls-server-name", "proxy-url")},
        **{key: cluster.flag(key) for key in ("insecure-skip-tls-verify", "disable-compression")},
        "certificate-authority-data": ca and base64.b64encode(ca.encode()).decode(),
        "config": extensions.get("client.authentication.k8s.io/exec"),
    }
    return {key: value for key, value in details.items() if value}
