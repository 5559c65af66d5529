"""Finds and merges kubeconfig files, and picks a cluster and a user from them, as kubectl does."""

import base64
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from forward.credentials.entry import Entry, Files, Selection
from forward.credentials.flags import apply_flags
from forward.model.errors import ConfigError, printable
from forward.model.spec import ClusterSpec
from forward.model.target import join_host_port
from forward.model.words import some_of, suggestion
from forward.net.pod import in_a_pod
from forward.system.files import kube_file
from forward.text.files import MAX_KUBECONFIG_BYTES
from forward.text.mistakes import no_break_space_hint

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"

_NEEDS_TRUST = {
    "exec": "run a command",
    "auth-provider": "use an auth-provider",
    **dict.fromkeys(
        ("tokenFile", "client-certificate", "client-key", "certificate-authority"), "read a file"
    ),
}


class _Document:
    """One parsed kubeconfig. Its entries are looked up every second, so the indexes by name are cached."""

    def __init__(self, top: Entry) -> None:
        self.top = top
        self._indexes: dict[str, dict[str, Entry]] = {}

    def named(self, kind: str) -> dict[str, Entry]:
        if kind not in self._indexes:
            self._indexes[kind] = {
                name: Entry(item.values, f"{kind} {name!r} in {item.where}", item.file).child(kind)
                for item in self.top.children(f"{kind}s")
                if (name := item.text("name"))
            }
        return self._indexes[kind]


class Kubeconfig:
    def __init__(self, spec: ClusterSpec) -> None:
        self.files = Files()
        self._spec = spec
        self._paths: list[str] | None = None
        self._texts: dict[str, str] = {}
        self._parsed: dict[str, _Document] = {}
        self._latest: Selection | None = None
        self._pinned: Selection | None = None
        self._in_pod = False

    def context_names(self) -> list[str]:
        return sorted(_merge(self._documents(), "context"))

    def select(self, rejected: bool = False) -> Selection:
        documents = None if self._pinned and self._in_pod else self._documents()
        with no_break_space_hint(self._texts):
            found = self._service_account() if documents is None else self._select(documents)
        selection = apply_flags(found, self._spec)
        if self._pinned:
            selection = replace(selection, namespace=self._pinned.namespace)
        self._latest = selection
        return selection

    def pin(self) -> None:
        """Make later calls of `select` keep the context and namespace that it last chose.

        Otherwise `kubectl config use-context` in another terminal would send traffic to another cluster.
        """
        self._pinned = self._latest

    def _select(self, documents: list[_Document]) -> Selection:
        spec, pinned = self._spec, self._pinned
        contexts, clusters, users = (_merge(documents, kind) for kind in ("context", "cluster", "user"))
        current = next(filter(None, (document.top.text("current-context") for document in documents)), None)
        name = spec.context or (pinned.context if pinned else current)
        # If the pinned context has left the file, follow the current one if that has the same server.
        if pinned and name and name not in contexts and current in contexts and not spec.context:
            renamed = clusters.get(contexts[current].text("cluster"))
            if renamed and renamed.text("server") == pinned.cluster.text("server"):
                name = current
        context = self._find(contexts, "context", name)
        cluster = self._find(clusters, "cluster", spec.cluster or context.text("cluster"), not spec.server)
        has_login = spec.token or spec.username or spec.client_certificate
        needs_user = not has_login and not (spec.server or cluster.text("server")).startswith("http://")
        user = self._find(users, "user", spec.user or context.text("user"), needs_user or bool(spec.user))
        if not spec.trusted:
            _refuse_local_access(cluster)
            _refuse_local_access(user)
        self._in_pod = False
        may_use_pod = spec.trusted and not isinstance(spec.kubeconfig, Mapping) and in_a_pod()
        if cluster.has("server") or spec.server:
            namespace = context.text("namespace")
            if not namespace and may_use_pod and os.path.isfile(f"{SERVICE_ACCOUNT}/token"):
                namespace = self._pods_namespace()
            return Selection(cluster, user, namespace or "default", name)
        if cluster.values:
            raise cluster.error("it has no server; add its URL")
        if name:
            raise context.error("it names no cluster; add one, or pass --cluster")
        if contexts:
            names = printable(some_of(sorted(contexts)))
            raise ConfigError(f"{self._name} sets no current-context; choose one of {names}")
        if not pinned and may_use_pod:
            self._in_pod = True
            return self._service_account()
        problem = f"{self._name} defines no context" if documents else f"found no {self._name}"
        raise ConfigError(f"{problem}; name a kubeconfig with --kubeconfig or KUBECONFIG, or pass --server")

    def _service_account(self) -> Selection:
        where = "the pod's service account"
        token, ca = f"{SERVICE_ACCOUNT}/token", f"{SERVICE_ACCOUNT}/ca.crt"
        if not self._spec.token and not os.path.exists(token):
            raise ConfigError(
                f"found no kubeconfig, and {where} has no token at {token}; "
                "set automountServiceAccountToken to true, or name a kubeconfig"
            )
        address = join_host_port(os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"])
        cluster = {
            "server": f"https://{address}",
            "certificate-authority": ca if os.path.exists(ca) else None,
        }
        return Selection(Entry(cluster, where), Entry({"tokenFile": token}, where), self._pods_namespace())

    def _pods_namespace(self) -> str:
        path = f"{SERVICE_ACCOUNT}/namespace"
        own = self.files.read(path).strip() if os.path.exists(path) else None
        return os.environ.get("POD_NAMESPACE") or own or "default"

    def _find(self, entries: dict[str, Entry], kind: str, name: str | None, required: bool = True) -> Entry:
        if name in entries:
            return entries[name]
        if not name or not required:
            return Entry({}, f"the {kind}'s flags")
        if not entries:
            raise ConfigError(f"no {kind} {name!r} in {self._name}, which is missing or has no {kind}s")
        hint = printable(suggestion(name, sorted(entries)))
        raise ConfigError(f"no {kind} {name!r} in {self._name}; {hint}")

    @property
    def _name(self) -> str:
        return f"kubeconfig {os.pathsep.join(self._paths)}" if self._paths else "the kubeconfig"

    def _documents(self) -> list[_Document]:
        given = self._spec.kubeconfig
        if isinstance(given, Mapping):
            return [_Document(Entry(given, "the kubeconfig"))]
        if self._paths is None:
            self._paths = _locate(self._spec)
        return [self._parse(path) for path in self._paths if given or os.path.exists(path)]

    def _parse(self, path: str) -> _Document:
        # Imported late, because a pod that uses only its service account needs no YAML parser.
        from forward.text.yaml import load_like_kubectl

        text = self.files.read(path, MAX_KUBECONFIG_BYTES)
        if self._texts.get(path) != text:
            document = load_like_kubectl(text, path)
            if not isinstance(document, Mapping | None):
                with no_break_space_hint({path: text}):
                    raise ConfigError(f"{path} is not a kubeconfig, which has clusters, users and contexts")
            self._texts[path], self._parsed[path] = text, _Document(Entry(document or {}, path, path))
        return self._parsed[path]


def _locate(spec: ClusterSpec) -> list[str]:
    given: Any = spec.kubeconfig
    if given:
        if not isinstance(given, str | os.PathLike) or "\n" in str(given) or str(given).startswith("{"):
            raise ConfigError("kubeconfig takes a file's path or a parsed dict; parse its text first")
        paths = [os.fspath(given)]
    elif spec.trusted:
        paths = (os.environ.get("KUBECONFIG") or kube_file("config")).split(os.pathsep)
    elif spec.server:
        paths = []
    else:
        raise ConfigError("an untrusted cluster needs a kubeconfig of its own; name one, or set trusted")
    return list(dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in paths if path))


def _merge(documents: list[_Document], kind: str) -> dict[str, Entry]:
    """Merge the files' entries of one kind. As in kubectl, the first file to define a name wins."""
    merged: dict[str, Entry] = {}
    for document in reversed(documents):
        merged |= document.named(kind)
    return merged


def _refuse_local_access(entry: Entry) -> None:
    for key, action in _NEEDS_TRUST.items():
        if entry.has(key):
            raise ConfigError(
                f"{entry.where}: an untrusted kubeconfig may not {action} ({key})",
                cure="put a token or certificates inline, "
                "or set trusted to true if you trust whoever wrote it",
            )


def own_node(host: str, port: int) -> str | None:
    """Return the name of this process's node, if we run in a pod of the cluster at `host` and `port`.

    From Kubernetes 1.30 on, a pod's service account token names its node, so this needs no setting and no
    RBAC permission. Returns None in any other case, and if the token names no node.
    """
    if not in_a_pod():
        return None
    own_address = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    if (host, str(port)) == own_address or f"{host}.".startswith("kubernetes.default.svc."):
        with suppress(OSError, ValueError, LookupError, TypeError), open(f"{SERVICE_ACCOUNT}/token") as token:
            claims = json.loads(base64.urlsafe_b64decode(token.read().split(".")[1] + "=="))
            return str(claims["kubernetes.io"]["node"]["name"])
    return None
