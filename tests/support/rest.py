"""The scripted apiserver's REST API: paths, discovery, and the verbs on objects."""

import json
import re
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import parse_qsl, unquote

from tests.support.objects import fields_match, labels_match

_PATH = re.compile(
    r"/(?:api/(?P<core>v1)|apis/(?P<group>[^/]+/[^/]+))(?:/namespaces/(?P<namespace>[^/]+)(?=/))?"
    r"(?:/(?P<plural>[^/]+)(?:/(?P<name>[^/]+)(?:/(?P<sub>[^/]+)(?P<rest>/.*)?)?)?)?"
)
_VERBS = {
    "GET": "get",
    "HEAD": "get",
    "POST": "create",
    "PUT": "update",
    "PATCH": "patch",
    "DELETE": "delete",
}


class Refusal(Exception):
    """Answered as a Status."""

    def __init__(self, code, message=None, reason=None, headers=()):
        phrase = HTTPStatus(code).phrase
        self.code, self.headers = code, headers
        self.status = {
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": {},
            "status": "Failure",
            "message": message or phrase,
            "reason": reason or ("Expired" if code == 410 else phrase.replace(" ", "")),
            "code": code,
        }


@dataclass
class Request:
    """An entry of the request log. `verb` and `resource` are RBAC's: "create", "pods/portforward"."""

    method: str
    target: str
    headers: dict
    body: bytes
    time: float

    def __post_init__(self):
        self.path, _, query = self.target.partition("?")
        self.query = dict(parse_qsl(query))
        match = _PATH.fullmatch(self.path)
        parts = match.groupdict("") if match else dict.fromkeys(_PATH.groupindex, "")
        self.api_version, self.namespace = parts["core"] or parts["group"], parts["namespace"]
        self.plural, self.name, self.rest = parts["plural"], unquote(parts["name"]), parts["rest"]
        self.resource = "/".join(filter(None, [self.plural, parts["sub"]]))
        self.verb = _VERBS.get(self.method, "")
        if self.verb == "get" and self.plural and not self.name:
            self.verb = "watch" if self.query.get("watch") in ("true", "1") else "list"

    def selects(self, object):
        metadata = object["metadata"]
        return (
            self.namespace in ("", metadata.get("namespace"))
            and labels_match(self.query.get("labelSelector", ""), metadata.get("labels", {}))
            and fields_match(self.query.get("fieldSelector", ""), object)
        )


def discovery(store, request):
    versions = sorted({resource.api_version for resource in store.resources.values()})
    if request.path == "/version":
        return {"major": "1", "minor": "34", "gitVersion": "v1.34.0"}
    if request.path == "/api":
        return {"kind": "APIVersions", "versions": ["v1"]}
    if request.path == "/apis":
        groups = {}
        for api_version in versions:
            name, _, version = api_version.rpartition("/")
            entry = {"groupVersion": api_version, "version": version}
            groups.setdefault(name, {"name": name, "versions": [], "preferredVersion": entry})
            groups[name]["versions"].append(entry)
        return {"kind": "APIGroupList", "apiVersion": "v1", "groups": [g for n, g in groups.items() if n]}
    if request.api_version not in versions:
        raise Refusal(404, "the server could not find the requested resource")
    resources = [
        {
            "name": resource.plural,
            "singularName": resource.kind.lower(),
            "kind": resource.kind,
            "namespaced": resource.namespaced,
            "shortNames": resource.short_names,
            "verbs": ["create", "delete", "get", "list", "patch", "update", "watch"],
        }
        for resource in store.resources.values()
        if resource.api_version == request.api_version
    ]
    return {"kind": "APIResourceList", "groupVersion": request.api_version, "resources": resources}


def find(store, plural, name, namespace):
    if object := store.get(plural, name, namespace):
        return object
    raise Refusal(404, f'{plural} "{name}" not found')


def listing(store, request, page_size=None):
    """A page of a list. Its token holds the version and the offset, so all pages show the same moment."""
    version, start = map(int, request.query.get("continue", f"{store.version}-0").split("-"))
    objects = {_key(each): each for each in store.list(request.plural)}
    for plural, old, new in reversed(store.history[version:]):
        if plural == request.plural:
            objects[_key(old or new)] = old
    items = [each for _, each in sorted(objects.items()) if each and request.selects(each)]
    limit = int(request.query.get("limit", 0))
    end = start + (min(limit, page_size or limit) or len(items))
    metadata = {"resourceVersion": str(version)}
    if end < len(items):
        metadata["continue"] = f"{version}-{end}"
    return {
        "kind": f"{store.resources[request.plural].kind}List",
        "apiVersion": request.api_version,
        "metadata": metadata,
        # As in the real one, the items of a list do not say their kind.
        "items": [
            {k: v for k, v in each.items() if k not in ("kind", "apiVersion")} for each in items[start:end]
        ],
    }


def events(store, request, since):
    """What a watcher has yet to see. An object that leaves its selector counts as deleted."""
    for version, (plural, old, new) in enumerate(store.history[since:], since + 1):
        if plural == request.plural:
            was, is_now = (bool(each and request.selects(each)) for each in (old, new))
            if is_now:
                yield {"type": "MODIFIED" if was else "ADDED", "object": new}
            elif was:
                metadata = {**old["metadata"], "resourceVersion": str(version)}
                yield {"type": "DELETED", "object": {**old, "metadata": metadata}}


def change(store, request):
    """Create, update, merge-patch or delete; returns the object."""
    plural, namespace = request.plural, request.namespace
    new = json.loads(request.body or b"{}")
    if request.verb == "create":
        if store.get(plural, name := new["metadata"]["name"], namespace):
            raise Refusal(409, f'{plural} "{name}" already exists', "AlreadyExists")
    else:
        old = find(store, plural, request.name, namespace)
        if request.verb == "delete":
            store.delete(plural, request.name, namespace)
            return old
        new = _merged(old, new) if request.verb == "patch" else new
        if new["metadata"].get("resourceVersion") not in (None, old["metadata"]["resourceVersion"]):
            raise Refusal(409, f'Operation cannot be fulfilled on {plural} "{request.name}"')
    if namespace:
        new["metadata"]["namespace"] = namespace
    return store.put({"kind": store.resources[plural].kind, **new})


def _merged(old, patch):
    if not (isinstance(old, dict) and isinstance(patch, dict)):
        return patch
    merged = old | {key: _merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _key(object):
    return object["metadata"].get("namespace", ""), object["metadata"]["name"]
